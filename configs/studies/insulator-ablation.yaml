title: What P2, S-ASFF and EDAM each add (the insulator paper, table 5 and figure 8)
recipe: paper-b
settings: {model.arch: yolov5s}
variants:
  Baseline: {model.p2: false, model.asff: false, model.deformable: none}
  P2: {model.p2: true, model.asff: false, model.deformable: none}
  P2 + S-ASFF: {model.p2: true, model.asff: true, model.deformable: none}
  P2 + S-ASFF + DAM: {model.p2: true, model.asff: true, model.deformable: dam}
  P2 + S-ASFF + EDAM: {model.p2: true, model.asff: true, model.deformable: edam}
columns: [precision, recall, map50, map50_95, classes]
pictures: [features]
