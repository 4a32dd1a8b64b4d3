_target_: cones.Compass
width: 64
