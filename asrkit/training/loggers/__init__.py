"""Where metrics and messages go: the run folder, W&B and MLflow."""
