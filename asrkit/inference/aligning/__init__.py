"""Forced alignment of references with their audio."""
