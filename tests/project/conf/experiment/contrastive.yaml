# @package _global_
# The last batch of each split has three samples or fewer.
defaults:
  - ranked
  - override /model: encoder
  - override /task: contrastive
  - _self_

data:
  val: {size: 19}
engine: {micro_batch: null}
optim: {_target_: torch.optim.SGD, lr: 0.1}
callbacks:
  probe: {_target_: kinds.Probe}
ckpt: {monitor: val/probe}
