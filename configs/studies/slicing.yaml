title: How finely SimAMWS should slice (the SA-YOLOv11s paper, table 4)
recipe: paper-a
split: val  # this study chooses a setting, which the test split must not do
settings: {model.arch: yolo11s, model.attention: simamws, model.box_loss: ciou}
variants:
  2 x 2: {model.grid: 2}
  3 x 3: {model.grid: 3}
  4 x 4: {model.grid: 4}
baseline: 3 x 3
columns: [precision, recall, map50, map50_95, fps]
