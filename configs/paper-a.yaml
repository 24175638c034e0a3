# The protocol of the SA-YOLOv11s paper (its table 3). What the paper leaves out follows YOLO11's published recipe.
trainer:
  max_epochs: 150
  accumulate_grad_batches: 8  # one step for every 64 images
model:
  arch: sa-yolo11s  # SimAMWS and U-IoU
  pretrained: none
  masks: false
  small_boxes: false
  optimization:
    optimizer: sgd
    learning_rate: 0.001
    final_rate: 0.01
    momentum: 0.937
    weight_decay: 0.0005
    warmup_epochs: 3.0
    warmup_momentum: 0.8
    warmup_bias_rate: 0.1
    fresh_norm_steps: 0
    ema_decay: 0.9999
    ema_ramp_steps: 2000
data:
  image_size: 416
  batch_size: 8
  augmentation:
    mosaic: 1.0
    focus: false
    square: true
    plain_epochs: 10
    scale: 0.5
    shift: 0.1
    transforms:
      - {name: ColorJitter, brightness: 0.4, contrast: 0.0, saturation: 0.7, hue: 0.015, p: 1.0}
      - {name: HorizontalFlip, p: 0.5}
