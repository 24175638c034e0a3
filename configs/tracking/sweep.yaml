# Copy this file, set data.path, and run `wandb sweep sweep.yaml`. Any option of `sa-yolo fit` can be a parameter.
name: sa-yolo recipe
method: bayes
run_cap: 30
metric: {name: val/best_fitness, goal: maximize}
command: [sa-yolo, fit, --config=wandb, "${args}"]
parameters:
  data.path: {value: photos/}
  model.optimization.learning_rate: {distribution: log_uniform_values, min: 0.0005, max: 0.01}
  model.optimization.weight_decay: {distribution: log_uniform_values, min: 0.005, max: 0.3}
  model.gains.cls: {distribution: log_uniform_values, min: 0.25, max: 3.0}
  data.augmentation.scale: {distribution: uniform, min: 0.1, max: 0.6}
