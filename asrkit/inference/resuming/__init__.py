"""Keeping what has been decoded, so that a killed job can go on."""
