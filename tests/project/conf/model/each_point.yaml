_target_: surveys.EachPoint
