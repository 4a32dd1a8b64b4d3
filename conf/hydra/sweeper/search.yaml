# Optuna's search for the best ckpt.monitor. It needs the `optuna` extra. The same command goes on where it stopped.
defaults:
  - optuna
  - _self_

direction: maximize
n_trials: 20
n_jobs: ${sweep.parallel}
sampler:
  seed: 0
