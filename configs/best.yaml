# Accuracy first: a pretrained ConvNeXt atto (a 15 MB download) under SA-YOLOv11n's neck and head.
# TTA (second_look) makes prediction take about three times as long.
model:
  arch: sa-yolo11n
  backbone: convnext_atto
  second_look: true
  optimization:
    usual_epochs: 30
    learning_rate: 0.006
    backbone_rate: 0.05
data:
  batch_size: 4
  augmentation:
    mosaic: 0.7
    scale: 0.5
    turn: 0.25
    transforms:
      - {name: HueSaturationValue, hue_shift_limit: 3, sat_shift_limit: 30, val_shift_limit: 40, p: 1.0}
      - {name: RandomBrightnessContrast, brightness_limit: 0.2, contrast_limit: 0.3, p: 0.8}
      - {name: ChannelShuffle, p: 0.25}
      - {name: ToGray, p: 0.1}
      - {name: HorizontalFlip, p: 0.5}
      - {name: VerticalFlip, p: 0.5}
