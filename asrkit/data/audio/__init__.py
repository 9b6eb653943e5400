"""Reading audio, and finding the speech in it."""
