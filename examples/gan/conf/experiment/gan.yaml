# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /data/transforms: none
  - override /model: gan
  - override /task: adversarial
  - override /optim: adam

optim:  # main: whatever the others leave, here the generator
  lr: 0.0005
  betas: [0.5, 0.99]
  extra:
    discriminator: {_target_: torch.optim.Adam, match: discriminator, lr: 0.001, betas: [0.5, 0.99]}
callbacks:
  samples: {_target_: gan.Samples}
ckpt:
  monitor: val/distance
engine:
  epochs: 4
