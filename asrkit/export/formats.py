"""Choose a model's heads for a format, and write it there or say what is in the way."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.checkpoint.nemo import export as nemo
from asrkit.checkpoint.transformers import export as transformers
from asrkit.errors import UserError
from asrkit.export import NEMO, ONNX, RUNTIMES, TRANSFORMERS
from asrkit.export.onnx import Onnx
from asrkit.heads import HEADS, choose_head
from asrkit.nn.model import SpeechModel

log = logging.getLogger(__name__)


class ExportFormat(Protocol):
    """The saving side of a `ModelFormat`: a module, or an object if it has options."""

    @property
    def reader(self) -> str:
        """The library that reads it, for messages."""

    @property
    def head_sets(self) -> Sequence[tuple[str, ...]]:
        """The combinations of heads that it can hold, the preferred one first."""

    def obstacles(self, bundle: ModelBundle) -> list[str]:
        """All else that keeps the format from holding the model, each in a few words."""

    def save(self, bundle: ModelBundle, path: Path) -> None:
        """Write a model that has no obstacles. Nothing appears at `path` unless it is whole."""


FORMATS: dict[str, ExportFormat] = {ONNX: Onnx(), TRANSFORMERS: transformers, NEMO: nemo}


def export_model(bundle: ModelBundle, path: Path, target: ExportFormat, head: str | None) -> None:
    """Write the model to `path` with only `head`, or else with all the heads that fit."""
    if bundle.model.precomputed:
        raise UserError(
            f"This model takes stored features, and {target.reader} would give it audio. Run it "
            "with asrkit itself, or train one on audio."
        )
    heads = [choose_head(bundle.model, head).name] if head else bundle.model.heads
    chosen, found = fit(bundle, heads, target)
    if found:
        remedy = next(remedies(bundle, chosen, target), "Run it with asrkit itself")
        who = f"{target.reader} cannot hold"
        if isinstance(target, Onnx):
            unable = [name for name in target.runtimes if fit(bundle, heads, Onnx([name]))[1]]
            who = f"{Onnx(unable).reader} cannot run"
        raise UserError(f"{who} this model: {'; '.join(found)}. {remedy}.")
    for other in (name for name in heads if name not in chosen.model.heads):
        hint = "" if fit(bundle, [other], target)[1] else f" For it, pass decoding.head={other}."
        log.info(f"This format has no room for the {other} head, so it is left out.{hint}")
    if not head and (better := bundle.default_head) and chosen.model.heads != [better]:
        log.warning(
            f"asrkit decodes this model with its {better} head, which validated better. An "
            f"export cannot record that, so for the same transcripts pass decoding.head={better}."
        )
    if bundle.config.get("prompt") and not chosen.config.get("prompt"):
        log.warning(
            "The head that takes the prompt is left out, so the export only transcribes, and "
            "cannot be told a language or whether to punctuate."
        )
    target.save(chosen, path)
    if bundle.base and bundle.base.license is None:
        log.warning(
            f"The licence of {bundle.base.name} is not known, so the model card names none. Look "
            "it up before sharing the export."
        )


def fit(bundle: ModelBundle, heads: list[str], to: ExportFormat) -> tuple[ModelBundle, list[str]]:
    """The model with as many of `heads` as the format has room for, and the obstacles to it."""
    for head_set in to.head_sets:
        if set(head_set) <= set(heads):
            return (chosen := with_heads(bundle, head_set)), to.obstacles(chosen)
    return with_heads(bundle, heads), [f"asrkit writes no {heads[0]} head in this format"]


def with_heads(bundle: ModelBundle, heads: Sequence[str]) -> ModelBundle:
    """The model with only these heads. It shares its weights with `bundle`."""
    whole = bundle.model
    model = SpeechModel(
        features=whole.features,
        augment=whole.augment,
        encoder=whole.encoder,
        heads={name: getattr(whole, name) if name in heads else None for name in whole.head_names},
        conditioning=whole.conditioning,
    )
    dropped = set(whole.head_names) - set(heads)
    if whole.conditioning is None and not any(HEADS[name].takes_prompt for name in heads):
        dropped.add("prompt")  # only a head that is left out read it
    config = {part: section for part, section in bundle.config.items() if part not in dropped}
    return replace(bundle, model=model.eval(), config=config, default_head=None)


def remedies(bundle: ModelBundle, chosen: ModelBundle, target: ExportFormat) -> Iterator[str]:
    """What would work, the smallest change first."""
    heads, runtimes = chosen.model.heads, RUNTIMES if isinstance(target, Onnx) else []
    changes = {f"--runtime {name}": fit(bundle, heads, Onnx([name])) for name in runtimes}
    changes |= {f"decoding.head={name}": fit(bundle, [name], target) for name in bundle.model.heads}
    changes |= {f"--format {name}": fit(bundle, heads, other) for name, other in FORMATS.items()}
    return (f"Pass {change}" for change, (_, found) in changes.items() if not found)
