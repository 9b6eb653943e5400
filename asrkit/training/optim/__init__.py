"""Optimisers, learning-rate schedules and the EMA."""
