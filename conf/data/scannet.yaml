# @package _global_
# A starting point, which does not reproduce any published figure.
defaults:
  - override /model: pointnext_seg_s
  - override /task: segmentation
  - override /data/transforms: coloured_scenes

data:
  _target_: expt.data.ScanNet
  path: ???  # holds scans/ and the split lists, or the train/ and val/ that Pointcept prepares
  val_fraction: 0.2  # of the scenes, only if the official split is not there
  features: [colour]  # or [normal, colour]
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
