# @package _global_
# It needs data.path: images in any folders.
defaults:
  - override /data: image_folder
  - override /data/transforms: none
  - override /model: encoder
  - override /task: contrastive

data:
  labelled: false
  size: 28
  channels: 1
  test_fraction: 0
  transforms:
    train:
      views: {_target_: contrastive.TwoViews}
    val: ${.train}
optim:
  lr: 0.005
ckpt:
  monitor: val/loss
engine:
  epochs: 3
