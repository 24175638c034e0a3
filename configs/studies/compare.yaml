title: SA-YOLOv11s beside five other detectors (its paper, table 7 and figures 5 to 7)
recipe: paper-a
seeds: 5
variants:
  YOLO11: {model.arch: yolo11s}
  SA-YOLO11: {model.arch: sa-yolo11s}
  YOLOv8: {model.arch: yolov8s}
  YOLOv5: {model.arch: yolov5s}
  SSD: {model.arch: ssd}
  Faster R-CNN: {model.arch: faster-rcnn}
columns: [precision, recall, map50, map50_95, fps]
