"""asrkit's sides."""

from functools import partial

import torch
from torch import Tensor

from asrkit.decoding.graphs import GraphedGreedy
from asrkit.decoding.greedy import greedy_transducer
from asrkit.decoding.search import encode
from asrkit.losses import transducer_loss
from asrkit.losses.ctc import KERNELS, ctc_loss, uses_kernels
from asrkit.losses.transducer.backend import select_backend
from asrkit.nn.dispatch import is_plain_linear
from asrkit.training.speed.paths import COMPILE, SpeedConfig, speed_up
from asrkit.types import Padded
from benchmarks.gpu.sides import System
from benchmarks.gpu.workload import Workload


def training(work: Workload, head: str, *, compiled: bool, kernels: bool = True) -> System:
    model, on_gpu = work.model(head), work.device.type == "cuda"
    # The compiled side warms up beside others, where a self-test's clock would mean nothing.
    choice = kernels and on_gpu and (compiled or "auto")
    seconds = max(count * duration for count, duration in work.batches.values())
    names = speed_up(model, SpeedConfig(compiled, kernels=choice), torch.bfloat16, seconds)
    if compiled and COMPILE not in names:
        raise RuntimeError("torch.compile failed its self-test")
    ctc_backend = {True: "cuda", False: "torch", "auto": "auto"}[choice]
    if head == "ctc" and uses_kernels(work.device, ctc_backend):
        names.append(KERNELS)
    paths = ", ".join(names) or "plain"
    backend = "auto" if on_gpu else "torch"  # numba would compile for seconds
    if head == "transducer":
        paths += f"; the transducer loss's {select_backend(work.device, backend).name} back end"

    def loss(audio: Padded, tokens: Padded) -> Tensor:
        encoded = model(audio)
        if head == "ctc":
            losses = ctc_loss(model.ctc(encoded), tokens, ctc_backend)
        else:
            inputs = model.transducer(encoded.values, tokens.values)
            layer, lengths = model.transducer.joint.output, (encoded.lengths, tokens.lengths)
            losses = transducer_loss(
                *inputs, layer.weight, layer.bias, tokens.values, *lengths, backend=backend
            )
        return losses.sum() / tokens.values.numel()

    return System(model, lambda *data: partial(loss, *data), paths)


def decoding(work: Workload, *, graphs: bool) -> System:
    model = work.emitting_model()
    for layer in model.encoder.blocks.modules():  # as trainer.precision=bf16-true
        if is_plain_linear(layer):
            layer.bfloat16()
    graphed = GraphedGreedy() if work.device.type == "cuda" else GraphedGreedy(lambda step: step)
    search = graphed if graphs else greedy_transducer

    def decode(audio: Padded) -> int:
        hypotheses = search(model.transducer, encode(model, audio, torch.bfloat16))
        if graphed.has_failed:
            raise RuntimeError("the search gave up its CUDA graphs")
        return sum(len(hypothesis.tokens) for hypothesis in hypotheses)

    return System(
        model, lambda audio, _: partial(decode, audio), "CUDA graphs" if graphs else "eager"
    )
