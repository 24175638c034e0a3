title: SimAMWS beside other attention modules (those that the SA-YOLOv11s paper names in table 2)
recipe: paper-a
settings: {model.arch: yolo11s}
variants:
  No attention: {model.attention: none}
  Spatial: {model.attention: spatial}
  ECA: {model.attention: eca}
  Coordinate: {model.attention: coordinate}
  Non-local: {model.attention: non-local}
  SimAM: {model.attention: simamws, model.grid: 1}
  SimAMWS: {model.attention: simamws}
columns: [precision, recall, map50, map50_95, parameters, fps]
