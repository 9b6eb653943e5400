"""Finding a batch size that fits, and holding less."""
