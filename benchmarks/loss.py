"""Joint plus transducer loss, forward and backward, beside torchaudio and the floor.

    python -m benchmarks.loss [--model MODEL --data DATA] [--prune 5]

The floor is the time that the four matrix products would take at the device's best rate:
2 x cells x H x V x (1 + 3 x the fraction of cells kept). Memory is the peak beyond the inputs and
their gradients. The peer's joint is a plain linear layer, not padded as the CUDA back end pads its
own. If torchaudio does not import, this installs it in an environment of its own.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from asrkit.losses.transducer.backend import select_backend
from benchmarks.loss_cases import Case, Shape, peaked_case, random_case, real_case
from benchmarks.measure import over_floor, peak_bytes, seconds, table
from benchmarks.peers import ROOT, TORCHAUDIO, rerun_beside

CPU_SHAPES = {"x8": Shape(8, 150, 40, 640, 1025), "x4": Shape(4, 400, 100, 640, 500)}
GPU_SHAPES = {"large": Shape(32, 400, 100, 640, 1025), "x4": Shape(32, 400, 100, 640, 500)}
TINY_SHAPES = {"tiny": Shape(2, 24, 12, 16, 9)}
HEAD = ["case", "skipped", "ms", "x floor", "MB", "torchaudio ms", "MB", "faster", "leaner"]

PeerLoss = Callable[..., Tensor]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--model", help="adds this model's joint, on the speech in --data")
    parser.add_argument("--data")
    parser.add_argument("--prune", type=int, help="adds the pruned loss with this width")
    parser.add_argument("--tiny", action="store_true", help="try the script, not the loss")
    parser.add_argument("--no-install", action="store_true", help="do without a missing peer")
    options = parser.parse_args()
    if bool(options.model) != bool(options.data):
        parser.error("--model and --data go together")
    peer = import_torchaudio()
    if peer is None and not options.no_install:
        rerun_beside("torchaudio", [*TORCHAUDIO, f"--editable={ROOT}"], "benchmarks.loss")

    device = torch.device(options.device)
    on_gpu = device.type == "cuda"
    shapes = TINY_SHAPES if options.tiny else GPU_SHAPES if on_gpu else CPU_SHAPES
    dtype = torch.float16 if on_gpu else torch.float32  # torchaudio has no bf16
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # they would slow the peer's products when peaked
    backend = select_backend(device, options.backend).name
    print(f"torch {torch.__version__}, {device}, {dtype}, back end {backend}, one CPU thread\n")

    def cases() -> Iterator[tuple[str, Case]]:
        for name, shape in shapes.items():
            case = random_case(shape, device, dtype, backend=options.backend)
            yield f"{name} random", case
            yield f"{name} peaked", (peaked := peaked_case(case))
            for kind, whole in (("random", case), ("peaked", peaked)) if options.prune else ():
                pruned = replace(whole, options=whole.options | {"prune": options.prune})
                yield f"{name} {kind}, pruned", pruned
        if options.model:
            yield (
                "real speech",
                real_case(options.model, options.data, device, dtype, backend=backend),
            )

    size = 64 if options.tiny else 8192 if on_gpu else 2048  # of the floor's matrices
    print(table([HEAD, *(compare(name, case, peer, size) for name, case in cases())]), "\n")
    shape = next(iter(shapes.values()))
    for name, durations in (("transducer", ()), ("TDT", range(5))):
        case = random_case(shape, device, dtype, backend=options.backend, durations=durations)
        print(f"{name}: {describe_scaling(case)}", flush=True)


def import_torchaudio() -> PeerLoss | None:
    try:
        from torchaudio.functional import rnnt_loss
    except (ImportError, OSError, RuntimeError):
        return None
    return rnnt_loss


def compare(name: str, case: Case, peer: PeerLoss | None, size: int) -> list[str]:
    print(f"Measuring {name}", file=sys.stderr)
    exact = replace(case, options=case.options | {"prune": None})
    weight, kept = case.inputs[2], exact.kept_fraction()
    device, jobs = weight.device, [case.step]
    if peer and not case.options.get("durations"):
        with suppress(torch.OutOfMemoryError):  # the peer needs many GB on a GPU
            torch.autograd.grad((expected := peer_losses(peer, case)).sum(), case.inputs)
            torch.testing.assert_close(exact.losses(), expected.float(), rtol=2e-2, atol=0.05)
            jobs.append(lambda: torch.autograd.grad(peer_losses(peer, case).sum(), case.inputs))
    [first] = seconds(device, 1, case.step)
    memory = [max(1, peak_bytes(device, job) - case.gradient_bytes) for job in jobs]
    times = seconds(device, 3 if first > 0.1 else 21, *jobs)
    row = [name, "-", f"{1e3 * times[0]:.1f}", "-"]
    if not case.options.get("prune"):
        operations = 2 * case.cells * weight.numel() * (1 + 3 * kept)
        row[1], row[3] = f"{1 - kept:.0%}", f"{over_floor(case.step, operations, weight, size):.2f}"
    row.append(f"{memory[0] / 1e6:.1f}")
    if len(jobs) == 1:
        return [*row, *["-"] * 4]
    ratios = [f"{times[1] / times[0]:.1f}x", f"{memory[1] / memory[0]:.0f}x"]
    return [*row, f"{1e3 * times[1]:.1f}", f"{memory[1] / 1e6:.0f}", *ratios]


def peer_losses(rnnt_loss: PeerLoss, case: Case) -> Tensor:
    encoded, predicted, weight, bias = case.inputs
    activate = getattr(torch, f"{case.options.get('activation', 'relu')}_")  # in place: leaner
    hidden = activate(encoded[:, :, None] + predicted[:, None])
    integers = [tensor.to(weight.device, torch.int32) for tensor in case.integers]
    return rnnt_loss(torch.nn.functional.linear(hidden, weight, bias), *integers, reduction="none")


def describe_scaling(case: Case) -> str:
    device, larger = case.inputs[0].device, case.repeated(10)
    memory = [peak_bytes(device, x.step) - x.gradient_bytes for x in (case, larger)]
    growth = (memory[1] - memory[0]) / (larger.cells - case.cells)
    # Ten of the small batch, so that both timings last alike and meet the same noise.
    ten_small, large = seconds(device, 1, lambda: [case.step() for _ in range(10)], larger.step)
    text = (
        f"{100 * ten_small:.1f} ms; ten times the cells take {10 * large / ten_small:.1f} times as "
        f"long, and {growth:.0f} more bytes a cell"
    )
    if device.type != "cpu":
        return text

    def on_threads(count: int) -> None:
        torch.set_num_threads(count)
        case.step()

    two, one = seconds(device, 3, partial(on_threads, 2), partial(on_threads, 1))
    return f"{text}; two threads are {one / two:.2f} times as fast as one"


if __name__ == "__main__":
    main()
