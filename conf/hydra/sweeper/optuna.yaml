# The keys of Hydra's plugin for Optuna, which expt's own search stands in for. hydra/sweeper=search has better defaults.
defaults:
  - sampler: tpe
  - _self_

_target_: expt.Search
direction: minimize
n_trials: 20  # in all, over every launch of the same search
n_jobs: 2  # trials that are drawn together
storage: null  # null: a journal file in outputs/.searches; or a database's URL
study_name: null
params: null  # KEY: SWEEP, beside those on the command line
search_space: null  # KEY: {type: float, low: 0.1, high: 1, log: true}
custom_search_space: null  # MODULE.NAME of a function (config, trial) that suggests further values
max_failure_rate: 0.0  # has no effect; see sweep.stop_on_failure
