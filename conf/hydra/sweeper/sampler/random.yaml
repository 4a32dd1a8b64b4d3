# null leaves Optuna's own default.
_target_: optuna.samplers.RandomSampler
seed: null
