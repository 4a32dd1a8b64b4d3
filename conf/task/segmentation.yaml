_target_: expt.tasks.Segmentation
label_smoothing: 0.0
class_weights: null
ignore_index: -1  # the label of points that do not count
focal_gamma: 0.0  # 2 is the usual focal loss
report: [miou, iou, confusion]  # also: mean_class_acc
# +task.extra_metrics.NAME._target_=... adds a metric
