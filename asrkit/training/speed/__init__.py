"""The `speed` keys: faster paths for the model in training, and their self-tests."""
