# @package _global_
defaults:
  - override /model: resnet18
  - override /data/transforms: photos

data:
  _target_: expt.data.ImageFolder
  path: ???
  size: 224
  channels: 3  # or 1
  fit: crop  # how an image becomes square; or pad, stretch
  val_fraction: 0.1  # held out of train, if there is no val folder
  test_fraction: 0.1  # set aside, if there are no split folders at all
  class_names: null  # null: found in the data
  pattern: "*"  # use only the files whose path matches
  skip_bad_files: false
  balanced: false  # draw training samples so that each class weighs the same
  pixel_range: auto  # or black and white in images of more than 8 bits, such as [0, 4095]
  labelled: true  # false takes files without classes, for pretraining
  folds: null  # for cross-validation: how many
  fold: null  # the one that is held out, from 0
  group_by: null  # keeps related files in one split: prefix, folder or a regular expression
