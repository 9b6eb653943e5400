# Needs pip install 'asrkit[wandb]'. It takes any other argument of Lightning's WandbLogger.
_target_: pytorch_lightning.loggers.WandbLogger
project: asrkit  # in W&B
name: null  # null is run_dir's name
offline: false  # true only writes to run_dir/wandb
