# @package _global_
# Qi et al., NeurIPS 2017, without normals: 90.7%. It SELECTS ON THE TEST SET; data=modelnet does not.
# Unlike theirs, BatchNorm's momentum stays the same throughout.
defaults:
  - override /data: modelnet_selected_on_test
  - override /data/transforms: pointnet2
  - override /model: pointnet2
  - override /task: classification
  - override /optim: adam
  - override /sched: pointnet

engine:
  epochs: 250
  batch_size: 16
  clip_norm: null
  precision: fp32
