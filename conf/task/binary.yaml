_target_: expt.tasks.Binary
threshold: 0.5  # the probability above which the answer is yes
pos_weight: null  # multiplies the loss of the targets that are yes
ranking: true  # auroc and ap, for which evaluation keeps every probability
extra_metrics: {}  # NAME: {_target_: ...}
