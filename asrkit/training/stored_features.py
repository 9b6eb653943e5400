"""A run on stored features: their format and statistics come from its training data."""

import copy
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from asrkit.config.features import SUBSAMPLING, is_precomputed, scaled_subsampling
from asrkit.data.corpus import Corpus
from asrkit.data.records import RowError, Utterance
from asrkit.data.stored_features import load_features
from asrkit.data.validation.formats import first_format, refuse_other_formats
from asrkit.inference.stored_features import format_of_model
from asrkit.nn.model import SpeechModel
from asrkit.settings import TARGET
from asrkit.training.corpora import Corpora

ROWS_CHECKED = 2000  # of each corpus before the run; the loader checks every row that it reads
ROWS_FOR_STATISTICS = 1000  # of all corpora together


def with_format_of_data(
    config: dict[str, Any], corpora: Corpora, given: Collection[str]
) -> dict[str, Any]:
    """A new run's config, with the width, frame shift and kind of its first training row."""
    if "finetune" in config or not is_precomputed(config) or "kind" in config["model"]["features"]:
        return config
    config = copy.deepcopy(config)
    features, encoder = config["model"]["features"], config["model"].get("encoder") or {}
    found = first_format(corpora.train[0])
    features |= {key: x for key, x in found._asdict().items() if features.get(key) is None}
    is_ours = encoder.get(TARGET) == "asrkit.nn.ConformerEncoder" and "subsampling" in encoder
    if is_ours and not {SUBSAMPLING, "model.encoder", "model"} & {*given}:
        encoder["subsampling"] = scaled_subsampling(encoder["subsampling"], found.frame_shift)
    return config


def check_corpora(corpora: Corpora, model: SpeechModel) -> None:
    if model.precomputed:
        for corpus in (*corpora.train, *corpora.val.values()):
            rows = spread(corpus, range(len(corpus)), ROWS_CHECKED)
            refuse_other_formats(rows, format_of_model(model.precomputed))


def estimate_statistics(corpora: Corpora, model: SpeechModel) -> None:
    """For global CMVN, unless the model has its constants already."""
    features = model.precomputed
    if not features or features.normalize != "fixed" or features.mean.any():
        return

    def matrices() -> Iterator[Tensor]:
        for corpus, rows in corpora.with_usable_rows():
            for utterance in spread(corpus, rows, -(-ROWS_FOR_STATISTICS // len(corpora.train))):
                with suppress(RowError):  # training reports it
                    matrix = load_features(utterance)
                    if matrix.shape[1] == features.width:
                        yield torch.from_numpy(matrix)

    features.estimate_statistics(matrices())


def spread(corpus: Corpus, rows: Any, most: int) -> Iterator[Utterance]:
    """At most so many of `rows`, evenly spaced, from the first."""
    return (corpus[row] for row in rows[:: -(-len(rows) // most)])
