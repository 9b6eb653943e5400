"""Training and greedy decoding on one GPU, beside Transformers and NeMo, in under 8 minutes.

    python -m benchmarks.gpu [--only SIDE...] [--sizes SIZE...] [--minutes N] [--rehearse]
    python -m benchmarks.gpu --count

It installs and downloads nothing, and exits with 1 if one of asrkit's sides does not finish.

Training. A step is forward and backward under bf16 autocast, gradient clipping, and fused AdamW or
asrkit's Muon. All sides have the same number of parameters, random weights, TF32, dropout of 0.1
in the encoder and none in the head. CTC is compared with CTC and RNN-T with RNN-T, for which
Transformers calls torchaudio; its TDT loss is a Python loop, and is left out. The audio is noise,
unpadded and already on the GPU. Transformers' features are made before the clock starts, while
the others' times include log-mel and SpecAugment.

asrkit takes the paths that a run would. asrkit-plain, without its kernels, runs only when named.

Transformers runs with SDPA and with plain attention. Inductor compiles its convolutions anew for
each length, so the compiled sides pad all of a batch's lengths to one, and compile the subsampler
and each block for that shape. transformers-whole compiles the whole encoder, with CUDA graphs. It
needs more --minutes, and runs only when named. NeMo runs where it is installed: with its own
attention and loss, and with SDPA and torchaudio's loss.

Decoding. Batched greedy RNN-T search, with the encoder's time, and with bf16 weights. Every side
loads the same random weights, whose blank bias is set so that they emit about 3.5 tokens a second.
Unlike speech's, those come several to a frame.

Figures. Each batch comes in four lengths, within 0.6 s of its own. "new shapes" is the first pass
over them, with any recompiling and planning, and "audio s/s" the best of two more. "of peak" counts
the model's multiply-adds alike for all sides, three times for a step, over the measured rate of a
large bf16 product. "peak GB" is all that torch has allocated, and "step GB" the part of it beyond
the weights and the optimiser's state. The profiles are of RNN-T with AdamW, and of decoding.

Counts. The operators and bytes of the encoder, and Muon's FLOP on each rank, are counted on meta
tensors, as count.py says. --count prints only these, and needs no GPU.

Each side and size has a process of its own. Those that compile do so first, all at once, and then
each has the GPU to itself. One that fails or runs out of time gets rows that say why.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import os
import signal
import sys
import time
from contextlib import suppress

import torch

from benchmarks.gpu import report
from benchmarks.gpu.count import counts
from benchmarks.gpu.processes import run_in_turn
from benchmarks.gpu.sides import SIDES
from benchmarks.gpu.timing import Result, Task, product_rate
from benchmarks.gpu.workload import SIZES, workloads


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=SIDES, metavar="SIDE", help=", ".join(SIDES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--minutes", type=float, default=7.25, help="the deadline (default: 7.25)")
    parser.add_argument(
        "--rehearse", action="store_true", help="try this script on the CPU, at a tiny size"
    )
    parser.add_argument("--count", action="store_true", help="only count operators and bytes")
    options = parser.parse_args()
    if not (options.rehearse or options.count) and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. `asrkit doctor` says why.")
    return options


def versions() -> str:
    found = []
    for name in ("torch", "transformers", "torchaudio", "nemo_toolkit"):
        try:
            found.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            found.append(f"no {name}")
    return ", ".join(found)


def prepare_rehearsal() -> None:
    """Forked processes inherit all of this, and so pay for no imports."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    compile_ = torch.compile
    torch.compile = lambda function, **options: compile_(
        function, backend="eager", dynamic=options["dynamic"]
    )
    torch.compile(lambda x: x + 1, dynamic=True)(torch.ones(2))  # which imports the rest of Dynamo
    with suppress(ImportError):  # which its sides will report
        importlib.import_module("benchmarks.gpu.in_transformers")


def main() -> int:
    options = parse_options()
    works = workloads(options.sizes, rehearsal=options.rehearse)
    if options.count:
        print(counts(works))
        return 0
    deadline = time.monotonic() + 60 * options.minutes
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the sides end with it
    if options.rehearse:
        prepare_rehearsal()
    has_nemo = importlib.util.find_spec("nemo") is not None
    usual = [x for x in SIDES if SIDES[x].by_default and (has_nemo or SIDES[x].library != "nemo")]
    tasks = [
        Task(name, work) for name in SIDES if name in (options.only or usual) for work in works
    ]

    place = "the CPU, in rehearsal" if options.rehearse else torch.cuda.get_device_name()
    peak = product_rate(works[0].device, 64 if options.rehearse else 8192)
    print(f"On {place}, with {versions()}.")
    print(f"The peak is {peak / 1e12:.3g} TFLOP/s, measured with a bf16 product.\n", flush=True)

    # A process that has touched CUDA cannot be forked, and an import may touch it.
    outcomes = run_in_turn(tasks, deadline, "fork" if options.rehearse else "spawn")
    results: list[Result] = []
    for task, (sent, ending) in zip(tasks, outcomes, strict=True):
        latest = {result.case: result for result in sent}
        results += [latest.get(case) or Result(case, failure=ending) for case in task.cases()]
    print(counts(works), end="\n\n")
    print(report.text(results, peak))
    return int(any(x.failure and x.library == "asrkit" for x in results))


if __name__ == "__main__":
    sys.exit(main())
