title: Three hosts with and without P2, S-ASFF and EDAM (the insulator paper, tables 2 to 4 and figures 6 and 7)
recipe: paper-b
variants:
  YOLOv5: {model.arch: yolov5s}
  YOLOv5 + modules: {model.arch: yolov5s-p2-asff-edam}
  YOLOv7: {model.arch: yolov7}
  YOLOv7 + modules: {model.arch: yolov7-p2-asff-edam}
  YOLOv8: {model.arch: yolov8s}
  YOLOv8 + modules: {model.arch: yolov8s-p2-asff-edam}
  SSD: {model.arch: ssd}
  Faster R-CNN: {model.arch: faster-rcnn}
columns: [map50, map50_95, classes, gflops, parameters, file_mb, inference_ms, nms_ms]
pictures: [detections]
