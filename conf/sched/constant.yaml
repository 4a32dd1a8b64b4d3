_target_: expt.sched.Constant
warmup_epochs: 0
warmup_steps: null  # in place of warmup_epochs
warmup_start_lr: 0.0
