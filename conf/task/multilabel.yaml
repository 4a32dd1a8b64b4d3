defaults:
  - binary
  - _self_

_target_: expt.tasks.Multilabel
