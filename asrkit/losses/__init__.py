"""The RNN-T, TDT and CTC losses. `docs/loss.md` explains the method."""

from asrkit.losses.transducer.loss import transducer_loss

__all__ = ["transducer_loss"]
