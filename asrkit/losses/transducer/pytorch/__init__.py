"""The back end in plain torch, which is the reference for the others."""
