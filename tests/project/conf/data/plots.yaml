# @package _global_
defaults:
  - override /task: segmentation

data:
  _target_: surveys.load
