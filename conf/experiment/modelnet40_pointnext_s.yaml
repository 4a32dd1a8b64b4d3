# @package _global_
# Qian et al., NeurIPS 2022: 93.2%. It SELECTS ON THE TEST SET, as they did; data=modelnet holds data out instead.
defaults:
  - override /data: modelnet_selected_on_test

model:
  initial_values: torch
engine:
  precision: fp32
