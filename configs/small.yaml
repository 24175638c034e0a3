# For an edge device with no GPU: a pretrained MobileNetV4 (a 15 MB download) under SA-YOLOv11n's neck and head.
model:
  arch: sa-yolo11n
  backbone: mobilenetv4_conv_small
  optimization:
    usual_epochs: 24
    learning_rate: 0.003
    backbone_rate: 0.2
    freeze_general: false
