"""The defaults that follow the training corpus."""
