title: Memory, latency and size (the SA-YOLOv11s paper, tables 5 and 6)
recipe: paper-a
trains: false  # each seed is one more measurement of untrained weights
seeds: 5
variants:
  YOLO11: {model.arch: yolo11s}
  YOLO11 + SimAM: {model.arch: yolo11s, model.attention: simamws, model.grid: 1}
  SA-YOLO11: {model.arch: sa-yolo11s}
  YOLOv5: {model.arch: yolov5s}
  YOLOv8: {model.arch: yolov8s}
columns: [memory_mb, latency_ms, parameters, layers, gflops, coco_parameters, coco_gflops]
