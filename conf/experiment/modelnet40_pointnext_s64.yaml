# @package _global_
# Qian et al., NeurIPS 2022, at twice the width: 93.7%. It SELECTS ON THE TEST SET; data=modelnet holds data out instead.
defaults:
  - override /data: modelnet_selected_on_test

model:
  width: 64
  initial_values: torch
engine:
  precision: fp32
