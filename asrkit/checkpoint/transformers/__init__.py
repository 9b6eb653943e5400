"""Parakeet models as Transformers stores them, read into asrkit's own modules without it."""
