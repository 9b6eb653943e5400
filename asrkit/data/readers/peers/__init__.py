"""The other lists of audio that common tools write, and NeMo's list of corpora."""
