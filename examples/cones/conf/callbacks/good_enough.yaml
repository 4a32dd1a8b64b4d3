good_enough:
  _target_: cones.GoodEnough
  degrees: 12
  times: 2
