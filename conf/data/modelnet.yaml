# @package _global_
# ModelNet40, with the PointNeXt recipe (Qian et al., NeurIPS 2022) as the default of everything else.
defaults:
  - override /model: pointnext_s
  - override /task: smoothed
  - override /data/transforms: pointnext
  - override /sched: pointnext

data:
  _target_: expt.data.ModelNet
  classes: 40
  root: ${oc.env:EXPT_DATA,null}  # null: the user's cache folder
  num_points: 1024
  val_fraction: 0.1  # of each training class, held out to choose the best epoch
  select_on_test: false  # true: hold nothing out, and let the test set choose, as most papers do
  packaging: auto  # hdf5, resampled or folders
  download: true
  url: null  # a mirror of the archive
  sha256: null  # its checksum, if that is another
  folds: null  # for cross-validation: how many
  fold: null  # the one that is held out, from 0

engine:
  epochs: 600
  clip_norm: 1.0
