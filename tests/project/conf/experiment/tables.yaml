# @package _global_
defaults:
  - override /model: linear
  - override /data: tables

engine: {epochs: 2, batch_size: 4, precision: fp32}
optim: {lr: 0.1}
dist: {device: cpu}
log: {tensorboard: false}
