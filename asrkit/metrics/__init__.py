"""WER, CER, BLEU and chrF of hypotheses against references."""
