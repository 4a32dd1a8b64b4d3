# @package _global_
# Qi et al., CVPR 2017: 89.2%. It SELECTS ON THE TEST SET; data=modelnet holds data out instead.
# Unlike theirs, BatchNorm's momentum stays the same throughout.
defaults:
  - override /data: modelnet_selected_on_test
  - override /data/transforms: light
  - override /model: pointnet
  - override /task: orthogonal
  - override /optim: adam
  - override /sched: pointnet

model:
  input_transform: true
  feature_transform: true
engine:
  epochs: 250
  clip_norm: null
  precision: fp32
