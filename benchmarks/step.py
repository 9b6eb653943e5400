"""A whole training step of a hybrid model, on batches of shapes that it has and has not met.

    python -m benchmarks.step [--large] [--type bfloat16] [--optim adamw] [--compile] [--profile]

Real batches hardly ever repeat a shape, so a library that prepares kernels for each one can make
training many times slower than a benchmark of one shape shows. Each time is the median of five
shapes, and "audio s/s" is for new ones. The audio is noise, already on the device, with no padding.
Memory is a step's peak, beyond the weights and the optimiser's state. It needs only torch and
numpy.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch

from asrkit import nn
from asrkit.losses import transducer_loss
from asrkit.losses.ctc import ctc_loss
from asrkit.nn.heads import Transducer
from asrkit.nn.model import SpeechModel
from asrkit.training.optim.optimizers import build_optimizer
from asrkit.training.speed.paths import SpeedConfig, speed_up
from benchmarks.measure import peak_bytes, seconds, table

RATE, TOKENS_A_SECOND, VOCABULARY, SHAPES = 16000, 3.5, 1024, 5
CONFORMER = {"subsampling": 4, "separable_subsampling": False, "kernel": 31}
ENCODERS = {
    "FastConformer 17 x 512": {"layers": 17, "dim": 512, "heads": 8, "subsampling_channels": 256},
    "Conformer 16 x 176": {"layers": 16, "dim": 176, "heads": 4, **CONFORMER},
}
LARGE = {
    "FastConformer 24 x 1024": {"layers": 24, "dim": 1024, "heads": 8, "subsampling_channels": 256}
}
TINY = {"tiny": {"layers": 1, "dim": 16, "heads": 2}}
TYPES = ("bfloat16", "float16", "float32")
OPTIM = {"lr": 1e-5, "betas": [0.9, 0.98], "eps": 1e-8, "weight_decay": 0.01}


def head_width(dim: int) -> int:
    return 640 if dim > 256 else 320


def hybrid(encoder_options: dict[str, int]) -> SpeechModel:
    dim = encoder_options["dim"]
    width, sizes = head_width(dim), {"vocabulary_size": VOCABULARY}
    predictor = nn.LstmPredictor(dim=width, dropout=0.2, **sizes)
    return SpeechModel(
        features=nn.LogMel(),
        augment=nn.SpecAugment(),
        encoder=nn.ConformerEncoder(input_dim=80, **encoder_options),
        heads={
            "transducer": Transducer(
                predictor, nn.Joint(encoder_dim=dim, predictor_dim=width, dim=width, **sizes)
            ),
            "ctc": nn.CtcHead(input_dim=dim, **sizes),
        },
    )


def batch(count: int, duration: float, device: torch.device) -> tuple[nn.Padded, nn.Padded]:
    samples, tokens = round(duration * RATE), round(duration * TOKENS_A_SECOND)
    audio = nn.Padded(0.1 * torch.randn(count, samples), torch.full((count,), samples))
    text = nn.Padded(torch.randint(VOCABULARY, (count, tokens)), torch.full((count,), tokens))
    return audio.to(device), text.to(device)


def step(
    model: SpeechModel,
    optimizer: torch.optim.Optimizer,
    dtype: torch.dtype,
    audio: nn.Padded,
    tokens: nn.Padded,
) -> None:
    with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
        encoded = model(audio)
        sides = model.transducer(encoded.values, tokens.values)
        layer, lengths = model.transducer.joint.output, (encoded.lengths, tokens.lengths)
        losses = transducer_loss(*sides, *layer.parameters(), tokens.values, *lengths, dropout=0.2)
        loss = losses.lerp(ctc_loss(model.ctc(encoded), tokens), 0.3).sum() / tokens.values.numel()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def profile(job: Callable[[], None], device: torch.device) -> str:
    """The operators that take the most time, each without those that it calls."""
    with torch.profiler.profile() as profiler:
        seconds(device, 1, job)
    key = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    events = profiler.key_averages()
    operators = [x for x in events if x.device_type == torch.autograd.DeviceType.CPU]
    operators.sort(key=lambda x: -getattr(x, key))
    rows = [[x.key, str(x.count), f"{getattr(x, key) / 1e3:.1f}"] for x in operators[:25]]
    total = sum(getattr(x, key) for x in operators)
    return table([["operator", "calls", f"ms, of {total / 1e3:.0f}"], *rows])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--large", action="store_true", help="an encoder of Parakeet 0.6B's size")
    size.add_argument("--tiny", action="store_true", help="try the script, not the model")
    parser.add_argument("--type", choices=TYPES, help="default: all on a GPU, else float32")
    parser.add_argument("--optim", choices=["adamw", "muon"], default="muon")
    parser.add_argument("--compile", action="store_true", help="as speed.compile")
    parser.add_argument("--activation-checkpointing", action="store_true")
    parser.add_argument("--profile", action="store_true", help="list one step's operators too")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = device.type == "cuda"
    torch.backends.cuda.matmul.allow_tf32 = True  # as trainer.tf32
    count, duration = (2, 1) if options.tiny else (100, 12) if on_gpu else (8, 8)
    types = [options.type] if options.type else TYPES if on_gpu else ["float32"]
    print(f"torch {torch.__version__}, {device}, batches of about {count} x {duration} s\n")
    rows = [["model", "type", "ms, new shape", "ms, met before", "ratio", "audio s/s", "peak MB"]]
    for name, sizes in (TINY if options.tiny else LARGE if options.large else ENCODERS).items():
        model = hybrid(sizes).to(device).train()
        optimizer = build_optimizer(OPTIM | {"name": options.optim}, model, fused=True)
        for type_name in types:
            dtype = getattr(torch, type_name)
            speed = SpeedConfig(options.compile, options.activation_checkpointing)
            paths = speed_up(model, speed, dtype, count * duration)
            print(f"{name}, {type_name}: {', '.join(paths) or 'the plain path'}")
            first, *others = (
                partial(step, model, optimizer, dtype, *batch(count, duration - n / 10, device))
                for n in range(-3, SHAPES - 2)
            )
            first()  # which makes the optimiser's state, and compiles
            memory = peak_bytes(device, first)
            new, met = (statistics.median(seconds(device, 1, *others)) for _ in range(2))
            figures = (
                f"{1e3 * new:.0f} {1e3 * met:.0f} {new / met:.2f} {count * duration / new:.0f}"
            )
            rows.append([name, type_name, *figures.split(), f"{memory / 1e6:.0f}"])
            if options.profile:
                print(f"{name}, {type_name}\n\n{profile(others[len(others) // 2], device)}\n")
    print(f"\n{table(rows)}")


if __name__ == "__main__":
    main()
