# @package _global_
# Ground, low and high vegetation and buildings in airborne LiDAR, in minutes on two cores. It needs data.path.
defaults:
  - override /data: lidar

data:
  label_map: land_cover
task:
  class_weights: inverse_sqrt
optim:
  lr: 0.005
  weight_decay: 0.02
sched:
  warmup_steps: 50
ckpt:
  every_epochs: null
  every_minutes: 2
engine:
  workers: 1
  max_steps: 2500
  eval_every_steps: 1250
