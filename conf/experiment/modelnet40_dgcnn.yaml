# @package _global_
# Wang et al., ACM Transactions on Graphics 2019: 92.9%. It SELECTS ON THE TEST SET; data=modelnet does not.
defaults:
  - override /data: modelnet_selected_on_test
  - override /model: dgcnn
  - override /optim: sgd
  - override /sched: cosine

optim:
  groups:
    decay_norms_and_biases: true
sched:
  min_lr: 0.001
engine:
  epochs: 250
  clip_norm: null
  precision: fp32
