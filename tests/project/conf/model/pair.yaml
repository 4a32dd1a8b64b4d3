_target_: kinds.Pair
