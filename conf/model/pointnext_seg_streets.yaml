# For outdoor scans in metres: the four stages reach 0.4 to 3.2 m.
defaults:
  - pointnext_seg_s
  - _self_

radius: 0.4
