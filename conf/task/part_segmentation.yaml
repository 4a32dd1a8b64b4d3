defaults:
  - segmentation
  - _self_

_target_: expt.tasks.PartSegmentation
categories: null  # ShapeNetPart's; or each with its number of parts, in the classes' order: [[chair, 4], [table, 3]]
report: [confusion]  # beside instance_miou, category_miou and category_iou
