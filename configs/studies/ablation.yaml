title: What SimAMWS and U-IoU each add (the SA-YOLOv11s paper, table 8)
recipe: paper-a
settings: {model.arch: yolo11s}
variants:  # the first is the baseline
  Baseline: {model.attention: none, model.box_loss: ciou}
  U-IoU: {model.attention: none, model.box_loss: uiou}
  SimAM: {model.attention: simamws, model.grid: 1, model.box_loss: ciou}
  SimAMWS: {model.attention: simamws, model.box_loss: ciou}
  SimAMWS + U-IoU: {model.attention: simamws, model.box_loss: uiou}
columns: [precision, recall, map50, map50_95, fps]
