# @package _global_
defaults:
  - override /data: tunes
  - override /model: listener

optim:
  lr: 0.02
engine:
  epochs: 10
