"""Change the tempo and not the pitch, with FFmpeg's filter. lhotse's own needs torchaudio's SoX."""

import math
from contextlib import suppress

import av
import numpy as np

_SLOWEST = 0.5  # that one atempo filter takes
_TAIL_SECONDS = 0.25  # of silence, since the filter loses a part of its last window


def change_tempo(samples: np.ndarray, rate: int, factor: float) -> np.ndarray:
    """Float32 (channels, samples), `factor` times as fast."""
    channels, length = samples.shape
    graph = av.filter.Graph()
    layout, stages = f"{channels}c", max(1, math.ceil(math.log(factor, _SLOWEST)))
    graph.link_nodes(
        graph.add("abuffer", f"sample_rate={rate}:sample_fmt=flt:channel_layout={layout}"),
        *(graph.add("atempo", str(factor ** (1 / stages))) for _ in range(stages)),
        graph.add("abuffersink"),
    ).configure()
    padded = np.pad(samples, ((0, 0), (0, round(_TAIL_SECONDS * rate))))
    frame = av.AudioFrame.from_ndarray(padded.T.astype(np.float32).reshape(1, -1), "flt", layout)
    frame.sample_rate, frame.pts = rate, 0
    graph.push(frame)
    graph.push(None)
    blocks = []
    with suppress(av.EOFError):
        while True:
            blocks.append(graph.pull().to_ndarray().reshape(-1, channels))
    return np.concatenate(blocks)[: round(length / factor)].T
