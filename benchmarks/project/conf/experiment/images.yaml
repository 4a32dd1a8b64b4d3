# @package _global_
defaults:
  - override /data: image_folder
  - override /model: mine
  - override /data/transforms: none

model: {_target_: mine.ConvNet}
data: {path: images, size: 64}
engine: {epochs: 2, precision: fp32}
dist: {device: cpu}
