title: Repeated random splits (the SA-YOLOv11s paper, table 9)
recipe: paper-a
seeds: 5
resplits: true  # each seed has its own split, by data.split_ratios, with near-duplicates kept together
settings: {model.arch: sa-yolo11s}
variants:
  SA-YOLO11: {}
columns: [precision, recall, map50, map50_95]
