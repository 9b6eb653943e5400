"""Hydra composition and its rules, for the command line and Python alike."""
