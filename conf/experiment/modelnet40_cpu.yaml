# @package _global_
# ModelNet40 on a laptop: a PointNeXt that thins fourfold, at a quarter of PointNeXt-S's cost. Held-out data picks the epoch.
defaults:
  - override /data: modelnet

data:
  transforms:
    train:
      scale: {low: 0.8, high: 1.25}
      translate: {distance: 0.1}
model:
  stages: 3
  stride: 4
  radius: 0.2
  radius_growth: 2.0
  dropout: 0.3
optim:
  lr: 0.003
sched:
  warmup_epochs: 1
engine:
  epochs: 20
  precision: fp32
