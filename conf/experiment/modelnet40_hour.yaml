# @package _global_
# modelnet40_cpu for an hour of two cores. It was tuned on held-out shapes, so now all train and the last epoch is tested.
defaults:
  - modelnet40_cpu

data:
  val_fraction: 0.0
  transforms:
    train:
      scale: {mirror: [x, y]}
model:
  neighbours: 24
engine:
  epochs: 60
