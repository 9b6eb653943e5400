"""Tell an attention decoder's loop from speech that repeats itself."""

import numpy as np

# A loop has more repeats than a card number has equal digits, or fewer that fill more tokens than
# those digits take when they are spelt in characters.
MANY_REPEATS = 21
FEW_REPEATS, MANY_TOKENS = 4, 129


def has_loop(tokens: list[int]) -> bool:
    """Whether some phrase follows itself too many times."""
    if len(tokens) < MANY_REPEATS:
        return False
    values = np.array(tokens)
    for period in range(1, len(tokens) // FEW_REPEATS + 1):
        differs = np.concatenate([[True], values[period:] != values[:-period], [True]])
        breaks = np.flatnonzero(differs)
        span = np.diff(breaks).max() - 1 + period
        if span >= min(MANY_REPEATS * period, max(FEW_REPEATS * period, MANY_TOKENS)):
            return True
    return False
