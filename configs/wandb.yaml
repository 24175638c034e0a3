# Adds Weights & Biases to any other config. Without a login it logs offline.
wandb:
  project: sa-yolo
