"""The encoder's fast paths for inference on a CPU. Tests compare each with the plain path."""
