# Every combination, in order.
_target_: optuna.samplers.GridSampler
seed: null
