# For whole objects in the unit sphere, of which it can tell the kind.
defaults:
  - pointnext_seg_s
  - _self_

radius: 0.12
global_context: true
