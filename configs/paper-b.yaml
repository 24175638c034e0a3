# The protocol of the insulator paper (Lu et al., 2024). What the paper leaves out follows YOLOv5's published recipe.
trainer:
  max_epochs: 300
  accumulate_grad_batches: 8  # one step for every 64 images
model:
  arch: yolov5s-p2-asff-edam
  pretrained: none
  masks: false
  small_boxes: false
  optimization:
    optimizer: sgd
    learning_rate: 0.01
    momentum: 0.937
    weight_decay: 0.0005
    warmup_bias_rate: 0.1
    fresh_norm_steps: 0
data:
  image_size: 640
  batch_size: 8
  split_ratios: [72, 8, 20]  # 8:2, with a tenth of the training part as val
  class_weighted_sampling: true
  augmentation:
    mosaic: 1.0
    focus: false
    square: true
    plain_epochs: 0
    scale: 0.5  # with shift, this also crops at random
    shift: 0.1
    transforms:
      - {name: HorizontalFlip, p: 0.5}
      - {name: VerticalFlip, p: 0.5}
      - {name: ColorJitter, brightness: 0.4, contrast: 0.2, saturation: 0.7, hue: 0.015, p: 1.0}
      - {name: GaussNoise, std_range: [0.01, 0.04], p: 0.25}
