# Name one as in `sched.scheduler._target_=torch.optim.lr_scheduler.OneCycleLR`, and add its arguments beside that.
defaults:
  - constant
  - _self_

_target_: expt.sched.Torch
interval: step  # or epoch: how often the scheduler is stepped
scheduler:
  _partial_: true
