# @package _global_
# The papers' protocol, whose scores are too high: the test set picks the epoch. The folder's name says so.
defaults:
  - modelnet
  - _self_

data:
  select_on_test: true
