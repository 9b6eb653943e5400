"""What every side is given: the sizes, the batches and the weights. And the FLOP in a step."""

from dataclasses import dataclass

import torch

from asrkit.decoding.greedy import greedy_transducer
from asrkit.decoding.search import encode
from asrkit.nn.model import SpeechModel
from asrkit.types import Padded
from benchmarks.step import (
    ENCODERS,
    LARGE,
    RATE,
    TINY,
    TOKENS_A_SECOND,
    VOCABULARY,
    batch,
    head_width,
    hybrid,
)

SIZES = {"17x512": ENCODERS["FastConformer 17 x 512"], "24x1024": LARGE["FastConformer 24 x 1024"]}
BATCHES = {"50 x 16 s": (50, 16.0), "8 x 15 s": (8, 15.0)}  # the second is data.batch_duration's
SPREAD = 0.6  # seconds by which a batch may be longer or shorter than its name says
MELS, FRAME_SECONDS, KERNEL = 80, 0.08, 9


@dataclass(frozen=True)
class Workload:
    size: str
    encoder: dict[str, int]
    batches: dict[str, tuple[int, float]]  # utterances, and the seconds of each
    device: torch.device
    repeats: int

    def data(self, name: str, offset: float = 0.0) -> tuple[Padded, Padded]:
        """Audio and tokens, which are the same in every process."""
        count, duration = self.batches[name]
        torch.manual_seed(0)
        with self.device:  # where noise is quicker to draw
            audio, tokens = batch(count, duration + offset, self.device)
        return Padded(audio.values, audio.lengths.cpu()), Padded(
            tokens.values, tokens.lengths.cpu()
        )

    def model(self, head: str) -> SpeechModel:
        """asrkit's model with one head, in which there is no dropout, as in Transformers'."""
        torch.manual_seed(0)
        with self.device:
            model = hybrid(self.encoder)
        model.transducer.predictor.dropout.p = 0.0
        setattr(model, "ctc" if head == "transducer" else "transducer", None)
        return model.to(self.device)

    @torch.no_grad()
    def emitting_model(self) -> SpeechModel:
        """A transducer whose random weights emit as many tokens as speech has."""
        model = self.model("transducer").eval()
        audio, _ = self.data(next(iter(self.batches)))
        subsampler, joint = model.encoder.subsample, model.transducer.joint
        # Random layers' outputs hardly vary with the audio, so all frames would emit or none.
        standardize(subsampler.project, subsampler(model.features(audio)).values)
        encoded = encode(model, audio, torch.bfloat16)  # whose rounding moves the count
        standardize(joint.project_encoder, joint.project_encoder(encoded.values))
        wanted, low, high = TOKENS_A_SECOND * audio.values.numel() / RATE, 0.0, 4.0
        for _ in range(9):
            joint.output.bias[joint.blank] = middle = (low + high) / 2
            count = sum(len(x.tokens) for x in greedy_transducer(model.transducer, encoded))
            low, high = (middle, high) if count > wanted else (low, middle)
        return model

    def flop_a_second(self, head: str, name: str) -> float:
        """To train on a second of audio: two for each multiply-add, in each of three passes."""
        count, duration = self.batches[name]
        frames, states = duration / FRAME_SECONDS, duration * TOKENS_A_SECOND + 1
        dim, channels = self.encoder["dim"], self.encoder["subsampling_channels"]
        width, classes, bands = head_width(dim), VOCABULARY + 1, MELS // 8
        # All that follows is for one encoder frame.
        subsampler = bands * channels * (9 * (16 + 4 + 1) + channels * (4 + 1) + dim)
        # The positions are projected once a batch.
        block = (23 + 2 / count) * dim**2 + KERNEL * dim + 3 * frames * dim
        rest = dim * classes
        if head == "transducer":
            rest = dim * width + 9 * width**2 * states / frames + states * width * classes
        return 6 * (subsampler + self.encoder["layers"] * block + rest) / FRAME_SECONDS


def standardize(layer: torch.nn.Linear, outputs: torch.Tensor) -> None:
    """Change `layer` so that its `outputs` (B, T, dim) would have zero mean and unit deviation."""
    deviation, mean = torch.std_mean(outputs, (0, 1))
    layer.weight.div_(deviation[:, None])
    layer.bias.sub_(mean).div_(deviation)


def workloads(sizes: list[str], *, rehearsal: bool) -> list[Workload]:
    if rehearsal:
        tiny = TINY["tiny"] | {"subsampling_channels": 4}
        return [Workload("tiny", tiny, {"2 x 1 s": (2, 1.0)}, torch.device("cpu"), repeats=1)]
    return [Workload(size, SIZES[size], BATCHES, torch.device("cuda"), repeats=2) for size in sizes]
