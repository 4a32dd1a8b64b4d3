_target_: torch.optim.AdamW
lr: 0.001  # the peak learning rate, which the schedule starts from
weight_decay: 0.05  # how strongly weights shrink; by default, biases and norms are spared
