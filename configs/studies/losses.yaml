title: U-IoU beside other box losses (those that the SA-YOLOv11s paper names in table 2)
recipe: paper-a
settings: {model.arch: yolo11s}
variants:
  CIoU: {model.box_loss: ciou}
  GIoU: {model.box_loss: giou}
  DIoU: {model.box_loss: diou}
  EIoU: {model.box_loss: eiou}
  SIoU: {model.box_loss: siou}
  WIoU: {model.box_loss: wiou}
  U-IoU: {model.box_loss: uiou}
columns: [precision, recall, map50, map50_95]
