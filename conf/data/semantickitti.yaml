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

ckpt:
  monitor: val/miou

engine:
  batch_size: 4
