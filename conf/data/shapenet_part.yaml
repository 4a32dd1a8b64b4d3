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

ckpt:
  monitor: val/instance_miou

engine:
  batch_size: 16
