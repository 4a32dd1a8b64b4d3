# @package _global_
# A starting point, which does not reproduce any published figure.
defaults:
  - override /model: pointnext_seg_objects
  - override /task: part_segmentation
  - override /data/transforms: aligned_parts

data:
  _target_: expt.data.ShapeNetPart
  path: ???  # shapenetcore_partanno_segmentation_benchmark_v0, or the same with _normal
  features: auto  # the normals, if the files have them
  normalise: sphere
  up: y  # the axis that is turned to z
  ignore_index: ${oc.select:task.ignore_index,-1}
  skip_bad_files: false
  feature_scales: auto  # or [[mean, deviation], ...] in place of those of the training split
  folds: null  # for cross-validation: how many
  fold: null  # the one that is held out, from 0
  group_by: null  # keeps related files in one fold: prefix, folder or a regular expression

ckpt:
  monitor: val/instance_miou

engine:
  batch_size: 16
