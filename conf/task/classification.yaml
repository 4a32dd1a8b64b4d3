_target_: expt.tasks.Classification
label_smoothing: 0.0
class_weights: null  # one for each class; or from their frequencies: inverse, inverse_sqrt, inverse_log
ignore_index: -100
topk: []  # beside acc: [5] adds top5
report: [mean_class_acc, confusion]  # also: miou, iou
extra_metrics: null  # NAME: {_target_: ...}
