_target_: cones.Direction
