"""Validate a model that is not the one in training: the pretrained one, or an interpolation."""

from collections.abc import Mapping

import torch

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.evaluation.scoring import AUTOMATIC
from asrkit.text.normalization import Normalizer
from asrkit.text.style import Style
from asrkit.training.datamodule import SpeechDataModule
from asrkit.training.validation.scorer import Scorer
from asrkit.training.validation.scoring import ValidationScoring, warn_of_lost_style


def validate(
    bundle: ModelBundle,
    data: SpeechDataModule,
    device: torch.device,
    normalizer: Normalizer | None,
    given: Mapping[str, str] | None = None,
) -> dict[str, Scorer]:
    """Score `bundle` on each validation set. Every rank must call it.

    `given` is for the pretrained model: the run's prompt keys, which its defaults lack.
    The model is left on `device`, in evaluation mode.
    """
    bundle.model.to(device).eval()
    ranks, scorers = data.planned.ranks, {}
    for loader in data.val_dataloader():
        scorer = Scorer(bundle, bundle.model.heads, normalizer, given=given or {})
        scorers[loader.name] = scorer
        for batch in loader:
            ranks.progress("a validation batch")
            scorer.add(batch.to(device))
        scorer.all_reduce(ranks)
    return scorers


def validate_pretrained(
    bundle: ModelBundle,
    data: SpeechDataModule,
    device: torch.device,
    scoring: ValidationScoring,
    targets: Style,
    given: Mapping[str, str] | None = None,
) -> dict[str, Scorer]:
    """As `validate`. Its hypotheses also decide whether `scoring` normalises."""
    scorers = validate(bundle, data, device, scoring.asked or AUTOMATIC, given)
    hypotheses = {name: scorer.hypothesis_style for name, scorer in scorers.items()}
    references = {name: scorer.reference_style for name, scorer in scorers.items()}
    scoring.choose(targets, references, hypotheses)
    warn_of_lost_style(scoring.pooled_targets(targets), sum(hypotheses.values(), Style()))
    for scorer in scorers.values():
        scorer.normalizer = scoring.normalizer  # the same, or None for the raw counts
    return scorers
