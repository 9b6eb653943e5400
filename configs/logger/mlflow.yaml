# Needs pip install 'asrkit[mlflow]'. It takes any other argument of Lightning's MLFlowLogger.
_target_: pytorch_lightning.loggers.MLFlowLogger
experiment_name: asrkit  # in MLflow
run_name: null  # null is run_dir's name
tracking_uri: null  # null is $MLFLOW_TRACKING_URI, or else mlflow.db in run_dir
