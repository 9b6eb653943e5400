"""Several processes as one job: who they are, how they start, talk, stop and fail."""
