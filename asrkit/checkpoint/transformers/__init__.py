"""Parakeet models as Transformers stores them, read and written without it."""
