"""Searches from encoder states to tokens."""
