# Every setting at its own default: SA-YOLOv11s, with distillation. `sa-yolo fit` without a config uses `best` instead.
{}
