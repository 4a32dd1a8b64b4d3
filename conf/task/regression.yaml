_target_: expt.tasks.Regression
loss: mse  # mae, huber
huber_delta: 1.0
extra_metrics: {}  # NAME: {_target_: ...}
