# @package _global_
defaults:
  - override /model: mine
  - override /data: mine

engine: {epochs: 2, precision: fp32}
dist: {device: cpu}
