_target_: torch.optim.SGD
lr: 0.1  # the peak learning rate, which the schedule starts from
momentum: 0.9  # the share of the last update that is carried over
nesterov: false  # whether to use Nesterov's momentum
weight_decay: 0.0001  # how strongly weights shrink; by default, biases and norms are spared
