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
  # +data.labelled=false takes files without classes, for pretraining
  # +data.balanced=true draws training samples so that each class weighs the same
  # +data.pixel_range=[0,4095] says which values are black and white in images of more than 8 bits
