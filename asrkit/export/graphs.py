"""The model's parts, with the inputs and outputs that the runtimes expect of NeMo's.

onnx-asr binds them by name, and sherpa-onnx by position. Time is the last axis.
"""

import math

import torch
from torch import Tensor, nn

from asrkit.data.public.demo import calibration_speech
from asrkit.nn.features import ENERGY_FLOOR, LogMel
from asrkit.nn.heads import LstmPredictor, Transducer
from asrkit.nn.model import SpeechModel
from asrkit.types import Padded

Axes = dict[str, dict[int, str]]  # each input's name, and its axes of any size
BY_BATCH, STATE = {0: "batch"}, {1: "batch"}
DECODER_INPUTS = {
    "targets": BY_BATCH,
    "target_length": BY_BATCH,
    "input_states_1": STATE,
    "input_states_2": STATE,
}
CTC_OUTPUTS = ("logprobs_by_input_frame", "logprobs")
DECODER_OUTPUTS = ("outputs", "prednet_lengths", "output_states_1", "output_states_2")
SPEECH_SECONDS = 10


class Graph(nn.Module):
    inputs: Axes
    outputs: tuple[str, ...]

    def example(self, batch: int, frames: int) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def realistic(self) -> tuple[Tensor, ...]:
        """Inputs on which to judge what quantisation loses."""
        return self.example(32, 1)


class Encoder(Graph):
    """One graph with the outputs of both heads, from which each head's file is cut."""

    def __init__(self, model: SpeechModel) -> None:
        super().__init__()
        self.model = model
        self.inputs = {"audio_signal": {0: "batch", 2: "frames"}, "length": BY_BATCH}
        self.outputs = ("outputs", "encoded_lengths", *(CTC_OUTPUTS if model.ctc else ()))

    def forward(self, audio_signal: Tensor, length: Tensor) -> tuple[Tensor, ...]:
        model, features = self.model, Padded(audio_signal.mT, length)
        values = features.values
        if model.features.normalize == "fixed":  # the runtime gives plain logarithms
            values = model.features.scaled(values - math.log(ENERGY_FLOOR))
        encoded = model.encoder(features.with_values(values * features.mask()[..., None]))
        if model.ctc is None:
            return encoded.values.mT, encoded.lengths
        log_probs = model.ctc(encoded).values
        # sherpa-onnx would round the number of frames down, and lose a token on the last one.
        # So it is told of no subsampling, and gets each frame several times, which CTC merges.
        rows, frames = torch.arange(length.shape[0])[:, None], torch.arange(values.shape[1])
        places = frames * encoded.lengths[:, None] // length[:, None].clamp(min=1)
        repeated = log_probs[rows, places.clamp(max=log_probs.shape[1] - 1)]
        return encoded.values.mT, encoded.lengths, repeated, log_probs

    def example(self, batch: int, frames: int) -> tuple[Tensor, ...]:
        lengths = torch.linspace(frames, frames // 2, batch).long()
        return torch.randn(batch, self.model.features.output_dim, frames), lengths

    def realistic(self) -> tuple[Tensor, ...]:
        """Features of speech: on noise, any rounding can change an encoder's states entirely."""
        features = self.model.features
        runtimes = LogMel(mels=features.output_dim, normalize=features.normalize is True).eval()
        samples, rate = calibration_speech(SPEECH_SECONDS)
        assert rate == runtimes.sample_rate
        speech = runtimes(Padded(torch.from_numpy(samples)[None], torch.tensor([len(samples)])))
        return speech.values.mT, speech.lengths


class Decoder(Graph):
    """One token at a time. A stateless predictor returns its second state unchanged."""

    def __init__(self, transducer: Transducer) -> None:
        super().__init__()
        self.transducer = transducer
        self.inputs, self.outputs = DECODER_INPUTS, DECODER_OUTPUTS
        _, [state, *_] = transducer.predictor(torch.zeros(1, 1, dtype=torch.int64))
        self.layers, _, self.width = state.shape

    def forward(
        self, targets: Tensor, target_length: Tensor, first: Tensor, second: Tensor
    ) -> tuple[Tensor, ...]:
        predictor = self.transducer.predictor
        used = 2 if isinstance(predictor, LstmPredictor) else 1
        predicted, state = predictor(targets.long(), (first, second)[:used])
        return predicted.mT, target_length.clone(), *(*state, second.clone())[:2]

    def example(self, batch: int, frames: int) -> tuple[Tensor, ...]:
        targets = torch.randint(self.transducer.joint.blank + 1, (batch, 1), dtype=torch.int32)
        states = (torch.randn(self.layers, batch, self.width) for _ in range(2))
        return targets, torch.ones(batch, dtype=torch.int32), *states


class Joiner(Graph):
    def __init__(self, transducer: Transducer) -> None:
        super().__init__()
        self.joint = transducer.joint
        self.inputs = {"encoder_outputs": BY_BATCH, "decoder_outputs": BY_BATCH}
        self.outputs = ("outputs",)

    def forward(self, encoded: Tensor, predicted: Tensor) -> tuple[Tensor, ...]:
        """(B, dim, 1) each, to logits (B, 1, 1, classes)."""
        frame = self.joint.project_encoder(encoded.mT)
        prefix = self.joint.project_predictor(predicted.mT)
        return (self.joint(frame[:, :, None], prefix[:, None]),)

    def example(self, batch: int, frames: int) -> tuple[Tensor, ...]:
        sides = self.joint.project_encoder, self.joint.project_predictor
        return tuple(torch.randn(batch, side.in_features, 1) for side in sides)


class DecoderJoint(Graph):
    def __init__(self, transducer: Transducer) -> None:
        super().__init__()
        self.decoder, self.joiner = Decoder(transducer), Joiner(transducer)
        self.inputs, self.outputs = {"encoder_outputs": BY_BATCH, **DECODER_INPUTS}, DECODER_OUTPUTS

    def forward(
        self, encoded: Tensor, targets: Tensor, target_length: Tensor, first: Tensor, second: Tensor
    ) -> tuple[Tensor, ...]:
        predicted, *others = self.decoder(targets, target_length, first, second)
        return *self.joiner(encoded, predicted), *others

    def example(self, batch: int, frames: int) -> tuple[Tensor, ...]:
        return self.joiner.example(batch, frames)[0], *self.decoder.example(batch, frames)
