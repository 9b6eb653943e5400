"""Two systems on the same utterances: whether they differ, and where."""
