"""Finding a corpus's faults."""
