"""Choose a model's heads for a format, and write it there or say what is in the way."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from asrkit.checkpoint.formats import ExportFormat, Nemo, Transformers
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.errors import UserError
from asrkit.export import LIBRARIES, NEMO, ONNX, RUNTIMES, TRANSFORMERS
from asrkit.export.runtimes import obstacles
from asrkit.nn.model import SpeechModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Onnx:
    runtimes: Sequence[str] = tuple(RUNTIMES)
    int8: bool = False
    most_heads = 2

    def obstacles(self, bundle: ModelBundle) -> list[str]:
        return [*dict.fromkeys(x for runtime in self.runtimes for x in obstacles(bundle, runtime))]

    def save(self, bundle: ModelBundle, path: Path) -> None:
        from asrkit.export.files import export  # it needs the onnx extra

        export(bundle, path, [*self.runtimes], int8=self.int8)


FORMATS: dict[str, ExportFormat] = {ONNX: Onnx(), TRANSFORMERS: Transformers(), NEMO: Nemo()}


def export_model(bundle: ModelBundle, path: Path, target: ExportFormat, head: str | None) -> None:
    """Without `head`, with as many heads as the format has room for, the default one first."""
    heads = bundle.model.heads
    if head is not None and head not in heads:
        raise UserError(f"This model has no {head} head. Choose {' or '.join(heads)}.")
    chosen = with_heads(bundle, [head] if head else heads[: target.most_heads])
    if found := target.obstacles(chosen):
        remedy = next(remedies(bundle, chosen, target), "Run it with asrkit itself")
        raise UserError(f"{who_cannot(chosen, target)} this model: {'; '.join(found)}. {remedy}.")
    if head is None and len(heads) > target.most_heads:
        log.info(
            f"This format has room for one head, so it gets the {heads[0]}. For the other, pass "
            f"decoding.head={heads[1]}."
        )
    target.save(chosen, path)
    if bundle.base and bundle.base.license is None:
        log.warning(
            f"The licence of {bundle.base.name} is not known, so the model card names none. Look "
            "it up before sharing the export."
        )


def with_heads(bundle: ModelBundle, heads: Sequence[str]) -> ModelBundle:
    """It shares its weights with `bundle`."""
    whole = bundle.model
    model = SpeechModel(
        features=whole.features,
        augment=whole.augment,
        encoder=whole.encoder,
        heads={name: getattr(whole, name) if name in heads else None for name in whole.head_names},
    )
    dropped = set(whole.head_names) - set(heads)
    config = {part: section for part, section in bundle.config.items() if part not in dropped}
    return replace(bundle, model=model.eval(), config=config)


def who_cannot(bundle: ModelBundle, target: ExportFormat) -> str:
    if isinstance(target, Onnx):
        runtimes = [runtime for runtime in target.runtimes if obstacles(bundle, runtime)]
        return f"{' and '.join(runtimes)} cannot run"
    return f"{LIBRARIES[NEMO if isinstance(target, Nemo) else TRANSFORMERS]} cannot hold"


def remedies(bundle: ModelBundle, chosen: ModelBundle, target: ExportFormat) -> Iterator[str]:
    """What would work, the smallest change first."""
    if isinstance(target, Onnx):
        yield from (f"Pass --runtime {name}" for name in RUNTIMES if not obstacles(chosen, name))
    for head in bundle.model.heads:
        if not target.obstacles(with_heads(bundle, [head])):
            yield f"Pass decoding.head={head}"
    for name, other in FORMATS.items():
        if not other.obstacles(with_heads(chosen, chosen.model.heads[: other.most_heads])):
            yield f"Pass --format {name}"
