_target_: expt.Log
every_steps: 20
level: info
max_file_mb: 20
profile_steps: null  # time and trace this many steps, after a warm-up
tensorboard: true
wandb: null  # see log=wandb
mlflow: null  # see log=mlflow
