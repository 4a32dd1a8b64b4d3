# @package _global_
defaults:
  - override /model: pointnext_seg_s
  - override /task: segmentation
  - override /data/transforms: parts

data:
  _target_: expt.data.Parts
  path: ???
  features: auto  # those of normal and colour that every file has; or a list of any fields
  normalise: sphere  # centre keeps the units
  up: z  # the axis that is turned to z
  columns: null  # of tables without a header, such as [x, y, z, r, g, b, _, label]
  ignore_index: ${oc.select:task.ignore_index,-1}
  val_fraction: 0.1  # held out of train, if there is no val folder
  test_fraction: 0.1  # set aside, if there are no split folders at all
  class_names: null  # null: found in the data
  pattern: "*"  # use only the files whose path matches
  skip_bad_files: false
  # +data.balanced=true draws training samples so that each class weighs the same
  # +data.label_map={floor:[1],furniture:[5,7]} makes the classes from the labels
  # +data.feature_scales=[[mean,deviation],...] replaces the statistics of the training split

ckpt:
  monitor: val/miou

engine:
  batch_size: 8
