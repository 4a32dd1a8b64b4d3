# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /data/transforms: none
  - override /model: encoder
  - override /task: contrastive

data:
  train_size: 20000
  val_fraction: 0.03
  transforms:
    train:
      views: {_target_: contrastive.TwoViews}
    val: ${.train}
optim:
  lr: 0.005
sched:
  warmup_steps: 20
callbacks:
  probe: {_target_: contrastive.NearestNeighbours, known: 5000}
ckpt:
  monitor: val/knn
engine:
  epochs: 3
  drop_last: true
