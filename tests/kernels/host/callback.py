"""For `trainer.callbacks`: with `speed.kernels=true`, a run on the CPU takes the GPU's kernels."""

from pytorch_lightning import Callback

from asrkit.kernels.launcher import LAUNCHERS
from tests.kernels.host.build import serial_launcher


class HostKernels(Callback):
    def __init__(self):
        LAUNCHERS["cpu"] = lambda program, _: serial_launcher(program)
