# A few minutes on a CPU, with nothing to download. The scenes are synthetic: rendered, not photographed.
trainer:
  max_epochs: 10
model:
  arch: sa-yolo11n
  pretrained: none
data:
  synthetic_scenes: 600
  image_size: 192
