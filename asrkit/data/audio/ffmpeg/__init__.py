"""What libsndfile does not read or do, through PyAV."""
