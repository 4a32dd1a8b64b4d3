# @package _global_
# ModelNet40 within an hour of two cores. It was tuned on held-out shapes, so now all train and the last epoch is tested.
defaults:
  - modelnet40_cpu

data:
  val_fraction: 0.0
  transforms:
    train:
      scale: {mirror: [x, y]}
    vote:
      shuffle: {_target_: expt.transforms.Shuffle}
      scale: {mirror: [x, y]}
model:
  stages: 4
  stride: 3
  neighbours: 16
  radius: 0.15
  radius_growth: 1.8
engine:
  epochs: 45
