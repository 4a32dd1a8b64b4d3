_target_: kinds.Encoder
norm: false
