# @package _global_
defaults:
  - override /data: cloud_folder
  - override /model: mine
  - override /data/transforms: none

model: {_target_: mine.CloudNet}
data: {path: clouds}
engine: {epochs: 1, precision: fp32}
dist: {device: cpu}
