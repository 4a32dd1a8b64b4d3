# @package _global_
defaults:
  - override /data: graphs
  - override /model: gin

optim:
  lr: 0.01
engine:
  epochs: 20
  eval_every_epochs: 5
