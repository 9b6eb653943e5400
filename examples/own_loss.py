"""Train with a loss term and a callback of your own. It takes the keys of `asrkit train`.

python examples/own_loss.py size=tiny data.train=train.jsonl data.val=dev.jsonl run_dir=runs/own
"""

import sys
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

import asrkit


def confidence_penalty(forward: Any, batch: Any, step: int) -> Tensor:
    """The negative entropy of the CTC head's output (Pereyra et al., 2017), summed over frames."""
    log_probs = forward.outputs["ctc"]  # values (B, T, V + 1) and lengths (B,)
    by_frame = (log_probs.values.exp() * log_probs.values).sum(dim=2)
    return (by_frame * log_probs.mask()).sum()


class StopAtWer(Callback):
    """End the run once it has reached a WER in several validations."""

    def __init__(self, target: float, times: int) -> None:
        self.target, self.times, self.reached = target, times, 0

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        # Every rank has the same metrics, so all decide alike.
        if not trainer.sanity_checking and trainer.callback_metrics["val/wer"] <= self.target:
            self.reached += 1
            trainer.should_stop |= self.reached >= self.times

    def state_dict(self) -> dict[str, int]:
        return {"reached": self.reached}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.reached = state_dict["reached"]


run = asrkit.train(
    sys.argv[1:],
    callbacks=[StopAtWer(target=0.05, times=2)],
    loss_terms={"confidence": (0.02, confidence_penalty)},
)
print(f"WER {run.metrics['val/wer']:.2%} after {run.step} steps: {run.best_model}")
print(f"The term ended at {run.metrics['train/confidence_loss']:.3f} a token.")
