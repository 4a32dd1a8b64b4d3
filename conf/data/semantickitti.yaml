# @package _global_
# A starting point, which does not reproduce any published figure.
defaults:
  - override /model: pointnext_seg_streets
  - override /task: segmentation
  - override /data/transforms: streets

data:
  _target_: expt.data.SemanticKITTI
  path: ???  # holds sequences/NN/velodyne and sequences/NN/labels
  features: [remission]
  ignore_index: ${oc.select:task.ignore_index,-1}
  skip_bad_files: false
  feature_scales: auto  # or [[mean, deviation], ...] in place of those of the training split
  folds: null  # for cross-validation: how many
  fold: null  # the one that is held out, from 0
  group_by: null  # keeps related files in one fold: prefix, folder or a regular expression

ckpt:
  monitor: val/miou

engine:
  batch_size: 4
