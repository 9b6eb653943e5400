"""WER and CER of hypotheses against references."""
