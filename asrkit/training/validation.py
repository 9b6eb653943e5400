"""Validate a model that is not the one in training: the pretrained one, or an interpolation."""

import torch

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.distributed.device import autocast_type
from asrkit.evaluation.scoring import AUTOMATIC
from asrkit.text.normalization import Normalizer
from asrkit.text.style import Style
from asrkit.training.datamodule import TrainingData
from asrkit.training.measure import warn_of_lost_style
from asrkit.training.scorer import Scorer


def validate(bundle: ModelBundle, data: TrainingData, device: torch.device) -> dict[str, Scorer]:
    """Score `bundle` on each validation set with the run's measure. Every rank must call it.

    The model is left on `device`, in evaluation mode.
    """
    return _score(bundle, data, device, data.measure.normalizer)


def validate_and_choose_measure(
    pretrained: ModelBundle, data: TrainingData, device: torch.device, targets: Style
) -> dict[str, Scorer]:
    """As `validate`, for the first model of a fine-tune, whose hypotheses decide the measure."""
    scorers = _score(pretrained, data, device, data.measure.asked or AUTOMATIC)
    hypotheses = {name: scorer.hypothesis_style for name, scorer in scorers.items()}
    references = {name: scorer.reference_style for name, scorer in scorers.items()}
    data.measure.choose(targets, references, hypotheses)
    warn_of_lost_style(targets, sum(hypotheses.values(), Style()))
    for scorer in scorers.values():
        scorer.normalizer = data.measure.normalizer  # the same, or None for the raw counts
    return scorers


def _score(
    bundle: ModelBundle, data: TrainingData, device: torch.device, normalizer: Normalizer | None
) -> dict[str, Scorer]:
    bundle.model.to(device).eval()
    precision = autocast_type(data.limits.precision)  # as in the validations that it competes with
    scorers = {name: Scorer(bundle, bundle.model.heads, normalizer) for name in data.val}
    for scorer, loader in zip(scorers.values(), data.val_dataloader(), strict=True):
        for batch in loader:
            data.ranks.watchdog.progress("a validation batch")
            with torch.autocast(device.type, precision, enabled=precision != torch.float32):
                scorer.add(batch.to(device))
        scorer.join(data.ranks)
    return scorers
