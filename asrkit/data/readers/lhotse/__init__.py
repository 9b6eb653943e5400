"""lhotse's data: cuts, recordings with supervisions, Shar, and stored features."""
