"""The bounds of one utterance, of its search, and of the cache of shards."""

# No word is this short, and whatever a model makes of a frame or two would be invented.
SHORTEST_SPEECH_SECONDS = 0.05
# The memory that attention takes grows with the square of the length.
LONGEST_UTTERANCE_SECONDS = 300.0
# Of audio, in Hz. Resampled from a damaged header's 1 Hz, a second's samples would last for hours.
SAMPLE_RATES = range(1_000, 768_001)
SAMPLE_RATES_IN_WORDS = f"{SAMPLE_RATES[0]:,} to {SAMPLE_RATES[-1]:,} Hz"
MAX_SYMBOLS_PER_STEP = 10  # a transducer's search then moves on
SHARD_CACHE_GB = 50.0  # where no command gives data.cache_size


def too_long(origin: str, seconds: float) -> str:
    return (
        f"{origin}: {seconds:.0f} s of audio is more than the {LONGEST_UTTERANCE_SECONDS:.0f} s "
        "that can be decoded at once. Cut it into utterances, in files or by offset and duration."
    )
