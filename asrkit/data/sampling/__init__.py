"""Which rows each epoch holds, and in which batches."""
