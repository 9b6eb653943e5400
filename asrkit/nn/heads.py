"""The heads. Each has one class a token, and then blank, whose id is `vocabulary_size`."""

import math
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.nn.cpu.products import has_faster_product, linear, product
from asrkit.nn.dropout import Dropout
from asrkit.settings import BelowOne, Count, Layers, Range
from asrkit.types import Padded

LstmState = tuple[Tensor, Tensor]
# With 0 and 1, every transcript has a path through any number of frames.
Durations = Annotated[
    list[int],
    Range(
        "different numbers of frames up to 64 that include 0 and 1, such as [0,1,2,3,4]",
        lambda given: {0, 1} <= set(given) <= set(range(65)) and len(set(given)) == len(given),
    ),
]


class CtcHead(nn.Module):
    """Encoder states to float32 log-probabilities (B, T, vocabulary_size + 1)."""

    def __init__(self, *, input_dim: int, vocabulary_size: int) -> None:
        super().__init__()
        self.output = output_layer(input_dim, vocabulary_size)

    def forward(self, encoded: Padded) -> Padded:
        return encoded.with_values(self.output(encoded.values).float().log_softmax(-1))


class LstmPredictor(nn.Module):
    """The transducer's summary of the tokens so far. Blank, embedded as zeros, is the start."""

    def __init__(
        self, *, vocabulary_size: int, dim: Count, layers: Layers = 1, dropout: BelowOne = 0.0
    ) -> None:
        super().__init__()
        self.output_dim = dim
        self.embedding = nn.Embedding(vocabulary_size + 1, dim, padding_idx=vocabulary_size)
        self.lstm = nn.LSTM(dim, dim, layers, batch_first=True)
        self.lstm.dropout = dropout if layers > 1 else 0.0  # it acts between layers
        self.dropout = Dropout(dropout)
        # For `one_step` in int8: each layer's products with its input and with its hidden state.
        self.quantized: list[list[nn.Module]] = []

    def forward(self, tokens: Tensor, state: LstmState | None = None) -> tuple[Tensor, LstmState]:
        """Continue from `state` over tokens (B, U): outputs (B, U, dim), and the new state."""
        # Not every CPU has a 16-bit LSTM, and this is a small part of the work on any device.
        with torch.autocast(tokens.device.type, enabled=False):
            if state is not None and tokens.shape[1] == 1 and not self.training:
                return self.one_step(self.embedding(tokens[:, 0]), state)
            outputs, new_state = self.lstm(self.embedding(tokens), state)
        return self.dropout(outputs), new_state

    def one_step(self, x: Tensor, state: LstmState) -> tuple[Tensor, LstmState]:
        """What `lstm` computes, which would first copy its weights into another layout."""
        states = []
        for layer, (hidden, cell) in enumerate(zip(*state, strict=True)):
            states.append(self.cell(layer, x, hidden, cell))
            x = states[-1][0]
        hiddens, cells = zip(*states, strict=True)
        return x[:, None], (torch.stack(hiddens), torch.stack(cells))

    def cell(self, layer: int, x: Tensor, hidden: Tensor, cell: Tensor) -> LstmState:
        """`torch.lstm_cell`, which for a wide predictor on a CPU has too slow a product."""
        of_input, of_hidden, input_bias, hidden_bias = weights = self.lstm.all_weights[layer]
        if self.quantized:
            gates = self.quantized[layer][0](x) + self.quantized[layer][1](hidden)
        elif has_faster_product(x, of_input):
            gates = product(x, of_input, input_bias) + product(hidden, of_hidden, hidden_bias)
        else:
            return torch.lstm_cell(x, (hidden, cell), *weights)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=-1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell


class StatelessPredictor(nn.Module):
    """It sees only the last `context` tokens, so it cannot learn the training texts by heart."""

    def __init__(
        self, *, vocabulary_size: int, dim: Count, context: Layers = 2, dropout: BelowOne = 0.0
    ) -> None:
        super().__init__()
        self.output_dim, self.context = dim, context
        self.embedding = nn.Embedding(vocabulary_size + 1, dim, padding_idx=vocabulary_size)
        self.mix = nn.Linear(context * dim, dim)
        self.dropout = Dropout(dropout)

    def forward(
        self, tokens: Tensor, state: tuple[Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor]]:
        """As `LstmPredictor`. The state holds the last embeddings, (context, B, dim)."""
        new = self.embedding(tokens.T)
        [before] = state or [new.new_zeros(self.context, *new.shape[1:])]
        seen = torch.cat([before, new])
        windows = torch.cat([seen[n + 1 : n + 1 + len(new)] for n in range(self.context)], dim=-1)
        return self.dropout(self.mix(windows).relu()).transpose(0, 1), (seen[-self.context :],)


# Their states are tuples of tensors of a fixed shape, with the batch as the second axis.
OWN_PREDICTORS = (LstmPredictor, StatelessPredictor)


class Joint(nn.Module):
    """Scores the next class from one encoder state and one predictor state.

    Training hands its parts to the fused loss, which computes `forward` without storing it.
    With `durations` it is a token-and-duration transducer (TDT): it also scores how many frames
    to move on by.
    """

    def __init__(
        self,
        *,
        encoder_dim: int,
        predictor_dim: int,
        vocabulary_size: int,
        dim: Count,
        activation: Literal["relu", "tanh", "sigmoid"] = "relu",
        dropout: BelowOne = 0.0,
        durations: Durations | None = None,
    ) -> None:
        super().__init__()
        self.blank = vocabulary_size
        self.durations = tuple(durations or ())
        self.activation = activation
        self.dropout = dropout
        self.project_encoder = nn.Linear(encoder_dim, dim)
        self.project_predictor = nn.Linear(predictor_dim, dim)
        self.output = output_layer(dim, vocabulary_size, len(self.durations))

    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """Logits of the tokens, blank and any durations, from two sides of shape (..., dim)."""
        hidden = getattr(torch, self.activation)(encoded + predicted)
        return linear(self.output, functional.dropout(hidden, self.dropout, self.training))


class Transducer(nn.Module):
    def __init__(self, predictor: nn.Module, joint: Joint) -> None:
        super().__init__()
        self.predictor = predictor
        self.joint = joint

    def forward(self, encoded: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The joint's two inputs for whole transcripts: (B, T, dim) and (B, U + 1, dim)."""
        predicted, _ = self.predictor(functional.pad(tokens, (1, 0), value=self.joint.blank))
        return self.joint.project_encoder(encoded), self.joint.project_predictor(predicted)

    def step(self, tokens: Tensor, state: object = None) -> tuple[Tensor, object]:
        """The joint's predictor input (B, dim) after one more token each, and the new state."""
        predicted, state = self.predictor(tokens[:, None], state)
        return linear(self.joint.project_predictor, predicted[:, 0]), state


def output_layer(dim: int, vocabulary_size: int, durations: int = 0) -> nn.Linear:
    """A layer that starts out giving blank about the share of frames that it will end up with.

    Otherwise the first steps make every frame look the same to say so, and the model stays blank.
    """
    layer = nn.Linear(dim, vocabulary_size + 1 + durations)
    with torch.no_grad():
        layer.bias[vocabulary_size] = math.log(4 * vocabulary_size)
    return layer
