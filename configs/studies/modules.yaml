title: What each module of the two papers adds to YOLO11 from scratch
recipe: default
settings: {model.arch: yolo11s, model.pretrained: none}
variants:  # the first is the baseline
  Baseline: {model.attention: none, model.box_loss: ciou}
  U-IoU: {model.attention: none, model.box_loss: uiou}
  SimAM: {model.attention: simamws, model.grid: 1, model.box_loss: ciou}
  SimAMWS: {model.attention: simamws, model.box_loss: ciou}
  SimAMWS + U-IoU: {model.attention: simamws, model.box_loss: uiou}
  P2: {model.p2: true}
  P2 + S-ASFF: {model.p2: true, model.asff: true}
  P2 + S-ASFF + EDAM: {model.p2: true, model.asff: true, model.deformable: edam}
columns: [precision, recall, map50, map50_95, classes, fps]
