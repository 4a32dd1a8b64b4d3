# @package _global_
defaults:
  - override /data: paragraphs
  - override /model: lora
  - override /task: model_loss

optim:
  lr: 0.005
ckpt:
  save_frozen: false
engine:
  max_steps: 30
  batch_size: 8
  eval_every_steps: 15
log:
  every_steps: 5
