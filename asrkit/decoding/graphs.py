"""Label-looping with CUDA graphs, each of which is first checked against the eager search."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from asrkit.decoding.greedy import LabelLoop, greedy_transducer
from asrkit.errors import first_line
from asrkit.nn.heads import Transducer
from asrkit.types import Hypothesis, Padded

log = logging.getLogger(__name__)

Step = Callable[[], None]
MAX_GRAPHS = 8
MIN_ROWS, MIN_FRAMES = 16, 256  # few sizes, since each costs a capture and a comparison


def capture(step: Step) -> Step:
    """Capture `step` as a CUDA graph, which reads the weights in place and sees them change."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # libraries set themselves up at a first call, which cannot be captured
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as a loader's, may use the GPU meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    return graph.replay


@dataclass
class Captured:
    loop: LabelLoop
    steps: tuple[Step, Step]
    compared_at: list[float] | None = None  # the weights' sums when it was last checked


class GraphedGreedy:
    """`greedy_transducer` with CUDA graphs. It must be called outside autocast."""

    def __init__(self, capture: Callable[[Step], Step] = capture) -> None:
        self.capture = capture
        self.captured: dict[tuple[int, ...], Captured] = {}
        self.has_failed = False

    def __call__(self, transducer: Transducer, encoded: Padded) -> list[Hypothesis]:
        if self.has_failed:
            return greedy_transducer(transducer, encoded)
        try:
            captured = self.for_batch(transducer, encoded)
            found = captured.loop.run(encoded, *captured.steps)
        except RuntimeError as error:
            self.fall_back(f"they failed ({first_line(error)})")
            return greedy_transducer(transducer, encoded)
        sums = torch.stack([weight.sum() for weight in transducer.parameters()]).tolist()
        if sums == captured.compared_at:
            return found
        # The eager search gets buffers of the same sizes, so that the two round alike.
        loop = LabelLoop(transducer, captured.loop.states)
        expected = loop.run(encoded, loop.scan, loop.predict_and_scan)
        if [(h.tokens, h.frames) for h in found] != [(h.tokens, h.frames) for h in expected]:
            self.fall_back("their output differs from the eager search's")
        captured.compared_at = sums
        return expected

    def for_batch(self, transducer: Transducer, encoded: Padded) -> Captured:
        batch, frames = encoded.values.shape[:2]
        sizes = rounded_up(batch, MIN_ROWS), rounded_up(frames, MIN_FRAMES)
        key = *sizes, *(weight.data_ptr() for weight in transducer.parameters())
        if key not in self.captured:
            if len(self.captured) == MAX_GRAPHS:
                del self.captured[next(iter(self.captured))]
            loop = LabelLoop(transducer, encoded.values.new_empty(*sizes, 0))
            steps = self.capture(loop.scan), self.capture(loop.predict_and_scan)
            self.captured[key] = Captured(loop, steps)
        return self.captured[key]

    def fall_back(self, reason: str) -> None:
        log.warning(f"The greedy search goes on without CUDA graphs: {reason}.")
        self.has_failed = True
        self.captured.clear()


def rounded_up(size: int, least: int) -> int:
    while least < size:
        least *= 4
    return least
