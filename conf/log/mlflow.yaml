# Also logs to MLflow. It needs the `mlflow` extra.
defaults:
  - default
  - _self_

mlflow:
  _target_: expt.MLflow
  tracking_uri: null  # by default as MLFLOW_TRACKING_URI says, or else sqlite:///mlflow.db
  experiment: expt
  tags: {}
