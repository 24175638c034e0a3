# `sa-yolo dashboard ENTITY/PROJECT` saves each of these views in a W&B project.
# A view shows the runs of one job type. A section has a panel for each entry of `lines`, `bars`, `media`, `tables`
# and `pr_curves`.
Training:
  job_type: train
  sections:
    Accuracy:
      lines: [[val/map50, val/map50_95], [val/precision, val/recall, val/f1]]
    Losses:
      lines: [[train/loss, val/loss], [train/box_loss, val/box_loss], [train/cls_loss, val/cls_loss]]
    Schedule:
      lines: [[learning_rate], [uiou_scale], [seconds]]
    Best epoch:
      media: [val/detections]
      tables: [val/per_class, val/confusion_matrix_table]
      pr_curves: [val/pr_curves_table]
Study runs:
  job_type: train
  group_by: wandb.variant
  sections:
    Scores:
      bars: [test/map50, test/map50_95, test/precision, test/recall]
    Curves:
      lines: [[val/map50], [train/loss], [val/loss]]
Study tables:
  job_type: table
  sections:
    Table:
      media: [study/figures]
      tables: [study/table]
Kernel benchmarks:
  job_type: benchmark
  sections:
    SimAMWS:
      media: [op_plot]
      tables: [op]
    In the model:
      media: [model_cost_plot]
      tables: [model_cost]
