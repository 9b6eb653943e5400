"""Training on the CPU beside NeMo, which it installs in an environment of its own.

    python -m benchmarks.training [encoder] [bf16] [step] [--threads N] [--only MODEL...]

encoder  forward and backward, and how far that is from the time of its matrix products alone, at
         the rate of the fastest large product that this CPU has
bf16     the same under bf16 autocast, on both sides
step     a whole hybrid step with the default optimiser, Muon, and with fused AdamW, beside NeMo's
         with AdamW, with its own loss and with torchaudio's

Both sides have the same sizes, torch, threads and batch of 8 x 8 s, with dropout on, and in float32
unless bf16 is named. They take turns, and each keeps its best time. Memory is the rise in a step.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from asrkit import nn
from asrkit.nn.cpu.products import prefers_onednn
from asrkit.training.optim.optimizers import build_optimizer
from benchmarks.measure import over_floor, peak_bytes, seconds, table
from benchmarks.peers import need_nemo
from benchmarks.step import CONFORMER, OPTIM, batch, hybrid, step

CPU = torch.device("cpu")
OPTIMIZERS = ("muon", "adamw")
SMALL = {"layers": 16, "dim": 176, "heads": 4}
MODELS: dict[str, dict[str, Any]] = {
    "conformer-small": SMALL | CONFORMER,
    "fastconformer-small": SMALL,
    "fastconformer-large": {"layers": 17, "dim": 512, "heads": 8, "subsampling_channels": 256},
}
HEADS = {
    "encoder": ["model", "ms", "NeMo ms", "faster", "x floor", "NeMo x floor"],
    "bf16": ["model", "ms", "NeMo ms", "faster"],
    "step": ["model", "optim", "ms", "faster than NeMo", "than with torchaudio", "of its memory"],
}


def compare_encoders(options: dict[str, Any], *, in_bf16: bool) -> Iterator[list[str]]:
    from benchmarks import nemo_model

    ours, theirs = nn.ConformerEncoder(input_dim=80, **options), nemo_model.encoder(options)
    assert len({sum(p.numel() for p in side.parameters()) for side in (ours, theirs)}) == 1
    features = nn.Padded(torch.randn(8, 800, 80), torch.full((8,), 800))
    by_band = features.values.mT.contiguous()

    def both_passes(encoder: torch.nn.Module, forward: Callable[[], torch.Tensor]) -> None:
        encoder.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, in_bf16):
            states = forward()
        states.float().square().sum().backward()

    own_pass = partial(both_passes, ours, lambda: ours(features).values)
    inputs = {"audio_signal": by_band, "length": features.lengths}
    nemos_pass = partial(both_passes, theirs, lambda: theirs(**inputs)[0])
    own, nemos = seconds(CPU, 3 if in_bf16 else 6, own_pass, nemos_pass)
    figures = f"{1e3 * own:.0f} {1e3 * nemos:.0f} {nemos / own:.2f}x".split()
    if not in_bf16:
        floors = over_floor(own_pass, 3 * forward_flop(options, features), by_band, 2048, repeats=2)
        figures += f"{floors:.2f}", f"{floors * nemos / own:.2f}"
    yield figures


def forward_flop(options: dict[str, Any], features: nn.Padded) -> int:
    """On the plain path, whose operators the counter knows."""
    with torch.device("meta"):
        encoder = nn.ConformerEncoder(input_dim=80, **options)
    with FlopCounterMode(display=False) as counter:
        encoder(features.to(torch.device("meta")))
    return counter.get_total_flops()


def compare_steps(options: dict[str, Any]) -> Iterator[list[str]]:
    from benchmarks import nemo_model

    ours, theirs, data = hybrid(options), nemo_model.Hybrid(options), batch(8, 8, CPU)
    optimizers = {x: build_optimizer(OPTIM | {"name": x}, ours, fused=True) for x in OPTIMIZERS}
    jobs = [partial(step, ours, x, torch.float32, *data) for x in optimizers.values()]
    jobs.append(partial(theirs.step, *data, with_torchaudio=True))
    *owns, mixed, stock = seconds(CPU, 3, *jobs, partial(theirs.step, *data, with_torchaudio=False))
    *memories, their_memory = (peak_bytes(CPU, job) for job in jobs)
    for name, own, memory in zip(OPTIMIZERS, owns, memories, strict=True):
        figures = f"{1e3 * own:.0f} {stock / own:.1f}x {mixed / own:.2f}x"
        yield [name, *figures.split(), f"{memory / their_memory:.0%}"]


PARTS = {
    "encoder": partial(compare_encoders, in_bf16=False),
    "bf16": partial(compare_encoders, in_bf16=True),
    "step": compare_steps,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(HEADS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    options = parser.parse_args()
    if unknown := set(options.parts) - HEADS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    need_nemo("benchmarks.training")
    torch.set_num_threads(options.threads)
    product = "oneDNN" if prefers_onednn() else "torch's own"
    print(f"torch {torch.__version__}, threads: {options.threads}, float32 product: {product}\n")
    for part in options.parts:
        rows = [HEADS[part]]
        for name in options.only:
            for figures in PARTS[part](MODELS[name]):
                rows.append([name, *figures])
                print(*rows[-1], file=sys.stderr, flush=True)
        print(table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
