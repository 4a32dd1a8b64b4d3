# @package _global_
defaults:
  - override /model: resnet_small
  - override /data/transforms: small_images

data:
  _target_: expt.data.FashionMNIST
  root: ${oc.env:EXPT_DATA,null}  # null: the user's cache folder
  val_fraction: 0.1  # of each training class, held out to choose the best epoch
  train_size: null  # keep only this many training images
  download: true
  url: null  # a mirror of the folder with the four files
  folds: null  # for cross-validation: how many
  fold: null  # the one that is held out, from 0

engine:
  batch_size: 128
