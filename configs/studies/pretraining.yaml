title: What a pretrained start adds to a recipe
recipe: default  # or --config best, or --config small
variants:  # the first is the baseline
  From scratch: {model.pretrained: none}
  Pretrained: {model.pretrained: auto}
columns: [precision, recall, map50, map50_95, classes, fps]
