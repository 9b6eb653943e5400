"""The CTC and transducer heads. Their classes are the V tokens and then blank, whose id is V."""

import math
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.nn.arguments import check_padded
from asrkit.nn.dispatch import Dropout, Linear, has_faster_product, product
from asrkit.settings import BelowOne, Count, Layers, Range, checks_types
from asrkit.types import Padded

LstmState = tuple[Tensor, Tensor]
# With durations 0 and 1, every transcript has a path through any number of frames.
Durations = Annotated[
    list[int],
    Range(
        "different numbers of frames up to 64 that include 0 and 1, such as [0,1,2,3,4]",
        lambda given: {0, 1} <= set(given) <= set(range(65)) and len(set(given)) == len(given),
    ),
]


class CtcHead(nn.Module):
    """A linear CTC head.

    Args:
        input_dim: the encoder's width.
        vocabulary_size: V, the number of tokens without blank.
    """

    @checks_types
    def __init__(self, *, input_dim: int, vocabulary_size: int) -> None:
        super().__init__()
        self.output = output_layer(input_dim, vocabulary_size)

    def forward(self, encoded: Padded) -> Padded:
        """Map `encoded` (B, T, input_dim) to float32 log-probabilities (B, T, V + 1)."""
        check_padded("encoded", encoded)
        return encoded.with_values(self.output(encoded.values).float().log_softmax(-1))


class LstmPredictor(nn.Module):
    """The RNN-T prediction network. Blank, embedded as zeros, is the start token.

    Args:
        vocabulary_size: V, the number of tokens without blank.
        dim: the width of the embedding and of the LSTM, which is also `output_dim`.
        layers: the number of LSTM layers.
        dropout: the dropout probability on each layer's output.
    """

    @checks_types
    def __init__(
        self, *, vocabulary_size: int, dim: Count, layers: Layers = 1, dropout: BelowOne = 0.0
    ) -> None:
        super().__init__()
        self.output_dim = dim
        self.embedding = nn.Embedding(vocabulary_size + 1, dim, padding_idx=vocabulary_size)
        self.lstm = nn.LSTM(dim, dim, layers, batch_first=True)
        self.lstm.dropout = dropout if layers > 1 else 0.0  # nn.LSTM drops out only between layers
        self.dropout = Dropout(dropout)
        # In int8 inference, this holds each layer's input and recurrent projections.
        self.quantized: list[list[nn.Module]] = []

    def forward(self, tokens: Tensor, state: LstmState | None = None) -> tuple[Tensor, LstmState]:
        """Map `tokens` (B, U) to outputs (B, U, dim) and the new state.

        A `state` is the LSTM's (h, c), each (layers, B, dim). None is the start of an utterance.
        """
        # Not every CPU has a 16-bit LSTM, and the LSTM is a small part of the work on any device.
        with torch.autocast(tokens.device.type, enabled=False):
            if state is not None and tokens.shape[1] == 1 and not self.training:
                return self.one_step(self.embedding(tokens[:, 0]), state)
            outputs, new_state = self.lstm(self.embedding(tokens), state)
        return self.dropout(outputs), new_state

    def one_step(self, x: Tensor, state: LstmState) -> tuple[Tensor, LstmState]:
        """Advance `state` by the embeddings `x` (B, dim), without nn.LSTM's copy of its weights."""
        states = []
        for layer, (hidden, cell) in enumerate(zip(*state, strict=True)):
            states.append(self._cell(layer, x, hidden, cell))
            x = states[-1][0]
        hiddens, cells = zip(*states, strict=True)
        return x[:, None], (torch.stack(hiddens), torch.stack(cells))

    def _cell(self, layer: int, x: Tensor, hidden: Tensor, cell: Tensor) -> LstmState:
        """`torch.lstm_cell`, with faster matrix products for a wide predictor on a CPU."""
        weight_ih, weight_hh, bias_ih, bias_hh = weights = self.lstm.all_weights[layer]
        if self.quantized:
            gates = self.quantized[layer][0](x) + self.quantized[layer][1](hidden)
        elif has_faster_product(x, weight_ih):
            gates = product(x, weight_ih, bias_ih) + product(hidden, weight_hh, bias_hh)
        else:
            return torch.lstm_cell(x, (hidden, cell), *weights)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=-1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell


class StatelessPredictor(nn.Module):
    """A stateless prediction network, whose short context cannot memorise the training texts.

    Args:
        vocabulary_size: V, the number of tokens without blank.
        dim: the width of the embedding and of the output, which is also `output_dim`.
        context: how many of the last tokens it sees.
        dropout: the dropout probability on the output.
    """

    @checks_types
    def __init__(
        self, *, vocabulary_size: int, dim: Count, context: Layers = 2, dropout: BelowOne = 0.0
    ) -> None:
        super().__init__()
        self.output_dim, self.context = dim, context
        self.embedding = nn.Embedding(vocabulary_size + 1, dim, padding_idx=vocabulary_size)
        self.mix = Linear(context * dim, dim)
        self.dropout = Dropout(dropout)

    def forward(
        self, tokens: Tensor, state: tuple[Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor]]:
        """Map `tokens` (B, U) to outputs (B, U, dim) and the new state.

        A `state` holds the last embeddings, (context, B, dim). None is the start of an utterance.
        """
        new = self.embedding(tokens.T)
        before = state[0] if state else new.new_zeros(self.context, *new.shape[1:])
        history = torch.cat([before, new])
        shifted = [history[n + 1 : n + 1 + len(new)] for n in range(self.context)]
        outputs = self.dropout(self.mix(torch.cat(shifted, dim=-1)).relu())
        return outputs.transpose(0, 1), (history[-self.context :],)


# These predictors' states are tuples of fixed-shape tensors, with the batch as the second axis.
OWN_PREDICTORS = (LstmPredictor, StatelessPredictor)


class Joint(nn.Module):
    """The RNN-T joint network. In training, `transducer_loss` computes its `forward` in chunks.

    Args:
        encoder_dim: the encoder's width.
        predictor_dim: the prediction network's width.
        vocabulary_size: V, the number of tokens without blank.
        dim: the hidden width, to which both inputs are projected.
        activation: applied to the sum of the two projections.
        dropout: the dropout probability after the activation.
        durations: makes it a token-and-duration transducer (TDT), which also predicts by which of
            these D numbers of frames to advance.
    """

    @checks_types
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
        self.project_encoder = Linear(encoder_dim, dim)
        self.project_predictor = Linear(predictor_dim, dim)
        self.output = output_layer(dim, vocabulary_size, len(self.durations))

    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """Logits (..., V + 1 + D) of the tokens, blank and the D durations.

        `encoded` and `predicted` are (..., dim), from `project_encoder` and `project_predictor`.
        """
        hidden = getattr(torch, self.activation)(encoded + predicted)
        return self.output(functional.dropout(hidden, self.dropout, self.training))


class Transducer(nn.Module):
    """An RNN-T or TDT head: a prediction network and a joint network."""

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
        return self.joint.project_predictor(predicted[:, 0]), state


def output_layer(dim: int, vocabulary_size: int, durations: int = 0) -> nn.Linear:
    """An output layer whose bias gives blank about the probability that a trained model does.

    Otherwise the first steps collapse the encoder's states to do so, and it emits only blanks.
    """
    layer = Linear(dim, vocabulary_size + 1 + durations)
    with torch.no_grad():
        layer.bias[vocabulary_size] = math.log(4 * vocabulary_size)
    return layer
