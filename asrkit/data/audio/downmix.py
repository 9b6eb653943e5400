"""Average channels into one, and notice where that loses speech."""

import numpy as np

OPPOSITE = -0.5  # a correlation of samples, below which two channels would cancel
ALIKE = 0.5  # a correlation of envelopes, above which two channels hold the same speech
ENVELOPE_SECONDS, FEWEST_FRAMES = 0.05, 10
# A channel has no speech if its envelope varies so little, beside its mean or the other channels.
STEADY, FAINT = 0.3, 0.01


def downmix(samples: np.ndarray) -> np.ndarray:
    """(samples, channels) to (samples,). A channel wired with the opposite sign is inverted."""
    if samples.shape[1] == 1 or not len(samples):
        return samples[:, 0]
    channels = samples.T.copy()  # each contiguous, which sums several times faster
    # Differences of samples also show it under hum that the channels have in common.
    centred = channels - channels.mean(axis=1, keepdims=True)
    for signals in (np.diff(channels), centred):
        products = (signals @ signals.T).astype(np.float64)
        norms = np.sqrt(products.diagonal())
        loudest = norms.argmax()
        if (is_opposite := products[loudest] < OPPOSITE * norms * norms[loudest]).any():
            channels[is_opposite] *= -1
            break
    return channels.mean(axis=0)


def channels_differ(samples: np.ndarray, rate: float) -> bool:
    """Whether channels of (samples, channels) hold different speech, as the two sides of a call do.

    Envelopes are compared, since those of microphones in one room agree where samples do not.
    """
    size = round(rate * ENVELOPE_SECONDS)
    if samples.shape[1] == 1 or (frames := len(samples) // size) < FEWEST_FRAMES:
        return False
    channels = samples[: frames * size].T.copy()
    envelopes = channels.reshape(-1, frames, size).std(axis=2).astype(np.float64)
    variation = envelopes.std(axis=1)
    has_speech = variation > np.maximum(STEADY * envelopes.mean(axis=1), FAINT * variation.max())
    return has_speech.sum() > 1 and np.corrcoef(envelopes[has_speech]).min() < ALIKE


def describe_differing(names: set[str], key: str = "data.channels") -> str:
    """A warning about the recordings whose differing channels were averaged."""
    others = f" (and of {len(names) - 1:,} more)" if len(names) > 1 else ""
    return (
        f"The channels of {min(names)}{others} hold different speech, as in a call, and averaging "
        f"them mixes it. Set {key} to split or to a channel's number."
    )
