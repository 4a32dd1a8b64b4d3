# @package _global_
# Generated solids: no download, and no benchmark.
defaults:
  - override /data/transforms: light

data:
  _target_: expt.data.GeneratedShapes
  train_size: 2048
  val_size: 512
  test_size: 512
  num_points: 256
  folds: null  # for cross-validation: how many
  fold: null  # the one that is held out, from 0
