# @package _global_
defaults:
  - override /data: cones
  - override /model: compass
  - override /task: direction
  - override /callbacks: good_enough

optim:
  lr: 0.003
ckpt:
  monitor: val/degrees
engine:
  epochs: 20
