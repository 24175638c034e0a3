title: Each scenario's scores, detections and heat maps (the SA-YOLOv11s paper, figures 8 and 9)
recipe: paper-a
variants:
  YOLO11: {model.arch: yolo11s}
  SA-YOLO11: {model.arch: sa-yolo11s}
  YOLOv8: {model.arch: yolov8s}
  YOLOv5: {model.arch: yolov5s}
  SSD: {model.arch: ssd}
  Faster R-CNN: {model.arch: faster-rcnn}
columns: [precision, recall, map50, map50_95, scenarios]
pictures: [detections, heat_maps]
