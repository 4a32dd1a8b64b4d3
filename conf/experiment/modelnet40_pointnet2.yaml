# @package _global_
# PointNet++ under the recipe of Qian et al., NeurIPS 2022: 93.0%. It SELECTS ON THE TEST SET; data=modelnet does not.
defaults:
  - override /data: modelnet_selected_on_test
  - override /model: pointnet2

engine:
  precision: fp32
