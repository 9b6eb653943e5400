"""Modules of a user's own."""

import time

import torch
from torch import nn

from asrkit.distributed.environment import launched_world
from asrkit.nn import CtcHead, LogMel


class IdleHead(CtcHead):
    def __init__(self, *, input_dim, vocabulary_size):
        super().__init__(input_dim=input_dim, vocabulary_size=vocabulary_size)
        self.unused = nn.Linear(2, 2)
        self.frozen = nn.Linear(2, 2).requires_grad_(False)


class FragileFeatures(LogMel):
    def forward(self, audio):
        return super().forward(audio.with_values(audio.values / (audio.values.abs() < 2)))


class SlowToBuild(CtcHead):
    def __init__(self, *, input_dim, vocabulary_size):
        super().__init__(input_dim=input_dim, vocabulary_size=vocabulary_size)
        time.sleep(6)


class Troubled(CtcHead):
    """On the last rank, its fifth call hangs or raises."""

    def __init__(self, *, input_dim, vocabulary_size, trouble):
        super().__init__(input_dim=input_dim, vocabulary_size=vocabulary_size)
        self.trouble, self.calls = trouble, 0

    def forward(self, encoded):
        self.calls += 1
        world = launched_world()
        if self.calls == 5 and world.rank == world.size - 1:
            if self.trouble == "raise":
                raise ZeroDivisionError("on purpose")
            time.sleep(999)
        return super().forward(encoded)


class SlowToValidate(CtcHead):
    def forward(self, encoded):
        time.sleep(1.5 * (not self.training and launched_world().rank == 0))
        return super().forward(encoded)


class TellsThreads(CtcHead):
    def forward(self, encoded):
        print(f"(threads: {torch.get_num_threads()})", flush=True)
        return super().forward(encoded)
