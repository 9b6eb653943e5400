"""A deep LSTM a layer at a time. cuDNN rebuilds its own dropout after each seeding, and waits."""

import copy
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.kernels.selection import Results, compare, race
from asrkit.kernels.tf32 import allow_tf32
from asrkit.nn.heads import LstmPredictor, LstmState
from asrkit.training.speed.self_test import Call, plain_forward, seeded

SELF_TEST_SIZES = 12, 40  # utterances and tokens: a default batch


def lstms_with_dropout(model: nn.Module) -> list[nn.LSTM]:
    predictors = [part for part in model.modules() if isinstance(part, LstmPredictor)]
    return [part.lstm for part in predictors if part.lstm.dropout]


def by_layers(lstm: nn.LSTM, x: Tensor, state: LstmState | None = None) -> tuple[Tensor, LstmState]:
    zeros, states = x.new_zeros(lstm.num_layers, len(x), lstm.hidden_size), []
    for layer, own in enumerate(lstm.all_weights):
        # cuDNN wants the layer's weights in a buffer of their own.
        flat = torch.cat([y.flatten() for y in own]).split([y.numel() for y in own])
        weights = [part.view_as(y) for part, y in zip(flat, own, strict=True)]
        start = [y[layer : layer + 1] for y in state or (zeros, zeros)]
        x = functional.dropout(x, lstm.dropout) if layer else x
        x, *end = torch.lstm(x, start, weights, True, 1, 0.0, True, False, True)
        states.append(end)
    hiddens, cells = zip(*states, strict=True)
    return x, (torch.cat(hiddens), torch.cat(cells))


def self_test(lstm: nn.LSTM, *, timed: bool) -> None:
    lstm = copy.deepcopy(lstm).train().requires_grad_()
    lstm.flatten_parameters()
    weights = dict(lstm.named_parameters())
    device, rate = next(lstm.parameters()).device, lstm.dropout

    def both_passes(call: Call) -> Results:
        with seeded(device):  # as each step of a run is
            output, _ = call(lstm, torch.randn(*SELF_TEST_SIZES, lstm.input_size, device=device))
        gradients = torch.autograd.grad(output.square().sum(), [*weights.values()])
        return {"the output": output.detach(), **dict(zip(weights, gradients, strict=True))}

    lstm.dropout = 0.0
    with allow_tf32(False):
        compare(both_passes(by_layers), both_passes(plain_forward))
    lstm.dropout = rate
    if timed:
        race(partial(both_passes, by_layers), partial(both_passes, plain_forward), device)
