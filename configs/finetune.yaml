# For `--model.init`: a short run at a low learning rate. The architecture, input size and TTA are the initial model's.
model:
  optimization:
    optimizer: muon
    usual_epochs: 8
    learning_rate: 0.002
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
