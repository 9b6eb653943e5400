"""N-gram language models, shallow fusion and phrase boosting."""
