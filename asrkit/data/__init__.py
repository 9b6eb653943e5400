"""Corpora on disk, their audio, and the batches made of them."""
