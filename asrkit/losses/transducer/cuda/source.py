"""The transducer loss's CUDA source, and the constants that it shares with Python."""

from pathlib import Path

from asrkit.kernels.nvrtc import Program, in_every_type
from asrkit.losses.transducer import primitives

SCATTER_CELLS, SCATTER_UNITS = 32, 4  # per thread
CONSTANTS = {
    "SCATTER_CELLS": SCATTER_CELLS,
    "SCATTER_UNITS": SCATTER_UNITS,
    **{name.upper(): number for number, name in enumerate(primitives.ACTIVATIONS)},
    **{k: getattr(primitives, k) for k in ("BLANK", "LABEL", "NORM", "NUM_SCORES", "NUM_ARCS")},
}
KERNELS = (
    *in_every_type("gather", "score", "softmax_gradient", "scatter"),
    "alpha_beta",
    "arc_posteriors",
)
PROGRAM = Program(Path(__file__).with_name("kernels.cu"), KERNELS, CONSTANTS)
