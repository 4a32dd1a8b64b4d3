# @package _global_
# A starting point, which does not reproduce any published figure.
defaults:
  - override /model: pointnext_seg_s
  - override /task: segmentation
  - override /data/transforms: coloured_scenes

data:
  _target_: expt.data.S3DIS
  path: ???  # holds Area_1 to Area_6, raw or as Pointcept prepares them
  test_area: 5
  val_fraction: 0.1  # of the other areas' rooms; the checkpoint is chosen on them
  features: [colour]
  normalise: centre
  ignore_index: ${oc.select:task.ignore_index,-1}
  skip_bad_files: false
  feature_scales: auto  # or [[mean, deviation], ...] in place of those of the training split
  folds: null  # for cross-validation: how many
  fold: null  # the one that is held out, from 0
  group_by: null  # keeps related files in one split: prefix, folder or a regular expression

ckpt:
  monitor: val/miou

engine:
  batch_size: 8
