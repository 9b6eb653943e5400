"""Training on Lightning. `run.train` is where to start reading."""
