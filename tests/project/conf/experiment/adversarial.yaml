# @package _global_
defaults:
  - ranked
  - override /model: pair
  - override /task: adversarial
  - _self_

optim:
  extra:
    critic: {_target_: torch.optim.SGD, match: critic, lr: 0.1, momentum: 0.5, sched: {_target_: expt.sched.Steps}}
ckpt: {monitor: val/loss}
