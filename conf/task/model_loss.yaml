_target_: expt.tasks.ModelLoss
mean_over: auto  # what the model's loss is the mean of: samples, tokens, next_tokens, or nothing for a sum
ignore_index: -100
extra_metrics: {}  # NAME: {_target_: ...}
