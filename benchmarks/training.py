"""Training on the CPU beside NeMo, which it installs in an environment of its own.

    python -m benchmarks.training [encoder] [step] [--threads N] [--only MODEL...]

encoder  forward and backward, and how far that is from the time of its matrix products alone
step     a whole hybrid step, beside NeMo's with its own loss and with torchaudio's

Both sides have the same sizes, torch, threads and batch of 8 x 8 s, in float32 with dropout on.
They take turns, and each keeps its best time. Memory is the rise during a step.
"""

import argparse
import sys
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from asrkit import nn
from benchmarks.measure import over_floor, peak_bytes, seconds, table
from benchmarks.peers import need_nemo
from benchmarks.step import CONFORMER, batch, hybrid, step

CPU = torch.device("cpu")
SMALL = {"layers": 16, "dim": 176, "heads": 4}
MODELS: dict[str, dict[str, Any]] = {
    "conformer-small": SMALL | CONFORMER,
    "fastconformer-small": SMALL,
    "fastconformer-large": {"layers": 17, "dim": 512, "heads": 8, "subsampling_channels": 256},
}
HEADS = {
    "encoder": ["model", "ms", "NeMo ms", "faster", "x floor", "NeMo x floor"],
    "step": ["model", "ms", "MB", "faster than NeMo", "than with torchaudio", "of its memory"],
}


def compare_encoders(options: dict[str, Any]) -> list[str]:
    from benchmarks import nemo_model

    ours, theirs = nn.ConformerEncoder(input_dim=80, **options), nemo_model.encoder(options)
    assert len({sum(p.numel() for p in side.parameters()) for side in (ours, theirs)}) == 1
    features = nn.Padded(torch.randn(8, 800, 80), torch.full((8,), 800))
    by_band = features.values.mT.contiguous()

    def own_pass() -> None:
        ours.zero_grad()
        ours(features).values.square().sum().backward()

    def nemos_pass() -> None:
        theirs.zero_grad()
        theirs(audio_signal=by_band, length=features.lengths)[0].square().sum().backward()

    with FlopCounterMode(display=False) as counter:
        ours(features)
    own, nemos = seconds(CPU, 8, own_pass, nemos_pass)
    floors = over_floor(own_pass, 3 * counter.get_total_flops(), by_band, 2048, repeats=2)
    figures = f"{1e3 * own:.0f} {1e3 * nemos:.0f} {nemos / own:.2f}x"
    return [*figures.split(), f"{floors:.2f}", f"{floors * nemos / own:.2f}"]


def compare_steps(options: dict[str, Any]) -> list[str]:
    from benchmarks import nemo_model

    ours, theirs, data = hybrid(options), nemo_model.Hybrid(options), batch(8, 8, CPU)
    optimizer = torch.optim.AdamW(ours.parameters(), 1e-5, fused=True)
    jobs = (
        partial(step, ours, optimizer, torch.float32, *data),
        partial(theirs.step, *data, with_torchaudio=True),
    )
    own, mixed, stock = seconds(CPU, 4, *jobs, partial(theirs.step, *data, with_torchaudio=False))
    memory = [peak_bytes(CPU, job) for job in jobs]
    figures = f"{1e3 * own:.0f} {memory[0] / 1e6:.0f} {stock / own:.1f}x {mixed / own:.2f}x"
    return [*figures.split(), f"{memory[0] / memory[1]:.0%}"]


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
    print(f"torch {torch.__version__}, threads: {options.threads}\n")
    for part in options.parts:
        compare, rows = compare_encoders if part == "encoder" else compare_steps, [HEADS[part]]
        for name in options.only:
            rows.append([name, *compare(MODELS[name])])
            print(*rows[-1], file=sys.stderr, flush=True)
        print(table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
