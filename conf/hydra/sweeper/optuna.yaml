# The keys of Hydra's plugin for Optuna, which expt's own search stands in for. hydra/sweeper=search has better defaults.
defaults:
  - sampler: tpe
  - _self_

_target_: expt.Search
direction: minimize  # whether to minimize or maximize the score of ckpt.monitor
n_trials: 20  # how many trials in all, over every launch of the same search
n_jobs: 2  # how many trials are drawn together
storage: null  # a database's URL; null keeps a journal file in outputs/.searches
study_name: null  # the study's name in the storage; null derives one from the search
params: null  # further sweeps as `KEY: SWEEP`, beside those on the command line
search_space: null  # further sweeps as `KEY: {type: float, low: 0.1, high: 1, log: true}`
custom_search_space: null  # MODULE.NAME of a function (config, trial) that suggests further values
max_failure_rate: 0.0  # has no effect; see sweep.stop_on_failure
