# @package _global_
# Rooms with a label for each point, in their own units. For surveys, see lidar.
defaults:
  - parts
  - override /data/transforms: scenes
  - _self_

data:
  normalise: centre
