"""Scoring a model on transcribed speech, and the report of its errors."""
