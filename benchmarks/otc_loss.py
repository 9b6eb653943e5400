"""The OTC loss beside torch's CTC, forward and backward, from the same log-probabilities.

    python -m benchmarks.otc_loss

OTC's time includes building the graphs and computing star. Neither includes the log-softmax.
torch's CTC gets float32 and ready tensors, in both layouts, of which the faster counts. With a
lexicon it gets each word's first pronunciation and no silence. "random" is a new model's output,
and "peaked" a trained one's. The last column is for the same text over ten times the frames.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from asrkit.losses.otc.backend import Backend
from asrkit.losses.otc.graph import Graphs, StarWeights
from asrkit.losses.otc.loss import otc_loss
from asrkit.losses.otc.selection import select_backend
from asrkit.types import Padded, Pronunciations
from benchmarks.measure import seconds, table

HEAD = ["case", "threads", "ms", "torch's CTC, ms", "ratio", "ten times the frames"]
STARS = StarWeights(-8.0, -1.0)
WORDS_A_SECOND = 2.7


class Shape(NamedTuple):
    vocabulary: int
    frame_rate: float
    word_lengths: tuple[int, ...]  # in tokens, each as likely
    has_lexicon: bool = False  # with optional silence, and two pronunciations for a word in five
    utterances: int = 16
    longest: float = 15.0  # seconds; the shortest is half as long


SHAPES = {
    "characters": Shape(28, 25.0, (3, 4, 5, 6, 9)),
    "1024 pieces": Shape(1024, 12.5, (1, 1, 1, 2, 3)),
    "phones": Shape(42, 25.0, (2, 3, 3, 4, 6), has_lexicon=True),
}
TINY_SHAPES = {"tiny": Shape(9, 12.5, (1, 2), utterances=2, longest=1.0)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--tiny", action="store_true", help="try the script, not the loss")
    options = parser.parse_args()
    device = torch.device(options.device)
    torch.set_flush_denormal(True)  # they would slow torch's CTC when peaked
    backend = select_backend(device, options.backend)
    print(f"torch {torch.__version__}, {device}, back end {backend.name}\n")
    rows = []
    for threads in (1, 2) if device.type == "cpu" and not options.tiny else (1,):
        torch.set_num_threads(threads)
        for name, shape in (TINY_SHAPES if options.tiny else SHAPES).items():
            for kind, peak in (("random", 0.0), ("peaked", 15.0)):
                rows.append(
                    [f"{name}, {kind}", str(threads), *compare(shape, peak, backend, device)]
                )
    print(table([HEAD, *rows]))


def compare(shape: Shape, peak: float, backend: Backend, device: torch.device) -> list[str]:
    durations = torch.linspace(shape.longest, shape.longest / 2, shape.utterances)
    transcripts = [random_transcript(shape, duration) for duration in durations.tolist()]
    tokens = Padded.stack([torch.tensor([t for w in x.words for t in w[0]]) for x in transcripts])
    frames = (durations * shape.frame_rate).long()
    short, long = (model_output(shape, tokens, n * frames, peak, device) for n in (1, 10))

    def otc(log_probs: Padded) -> None:
        graphs = Graphs.of(transcripts, shape.vocabulary, STARS)
        losses, _ = otc_loss(log_probs, graphs, backend)
        torch.autograd.grad(losses.sum(), log_probs.values)

    by_frame = short.values.detach().transpose(0, 1)
    peers = [ctc(x, tokens.to(device), frames) for x in (by_frame, by_frame.contiguous())]
    own, *theirs = seconds(device, 9, partial(otc, short), *peers)

    def ten_short() -> None:
        for _ in range(10):
            otc(short)

    # Ten of the short batch, so that both timings last alike and meet the same noise.
    ten, longer = seconds(device, 3, ten_short, partial(otc, long))
    ratios = f"{own / min(theirs):.2f}x", f"{10 * longer / ten:.1f}x"
    return [f"{1e3 * own:.1f}", f"{1e3 * min(theirs):.1f}", *ratios]


def random_transcript(shape: Shape, duration: float) -> Pronunciations:
    draw = random.Random(duration)

    def word() -> list[list[int]]:
        length = draw.choice(shape.word_lengths)
        count = 2 if shape.has_lexicon and draw.random() < 0.2 else 1
        return [draw.choices(range(1, shape.vocabulary), k=length) for _ in range(count)]

    words = [word() for _ in range(round(WORDS_A_SECOND * duration))]
    return Pronunciations(words, silence=0 if shape.has_lexicon else None)


def model_output(
    shape: Shape, tokens: Padded, frames: Tensor, peak: float, device: torch.device
) -> Padded:
    """Noise, with `peak` added to the logits of evenly spread tokens and of the blanks between."""
    favoured = torch.full((len(frames), int(frames.max())), shape.vocabulary)
    for row, ids, length in zip(favoured, tokens.unbind(), frames, strict=True):
        row[torch.arange(len(ids)) * length // len(ids)] = ids
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(*favoured.shape, shape.vocabulary + 1, generator=generator)
    logits.scatter_add_(2, favoured[..., None], torch.full((*favoured.shape, 1), peak))
    return Padded(logits.log_softmax(2).to(device).requires_grad_(), frames)


def ctc(by_frame: Tensor, tokens: Padded, frames: Tensor) -> Callable[[], object]:
    log_probs, blank = by_frame.detach().requires_grad_(), by_frame.shape[2] - 1
    arguments = log_probs, tokens.values, frames, tokens.lengths, blank, "sum"
    return lambda: torch.autograd.grad(torch.nn.functional.ctc_loss(*arguments), log_probs)


if __name__ == "__main__":
    main()
