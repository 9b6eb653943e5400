"""One file a kind of head. Other code goes through `HEADS` and `heads_of`, never by name."""

import importlib
import pkgutil
from typing import Annotated

from asrkit.errors import UserError
from asrkit.heads.base import Head
from asrkit.nn.model import SpeechModel
from asrkit.settings import Range

# Each of these modules has the name of its head, and gives the class as `HEAD`.
_FOUND = [x.name for x in pkgutil.iter_modules(__path__) if x.name not in ("base", "search")]
# The order is that in which they are built, and a model's first is its default, unless
# another has validated better (`ModelBundle.default_head`).
HEADS: dict[str, type[Head]] = {
    name: importlib.import_module(f"{__name__}.{name}").HEAD
    for name in ("transducer", *(x for x in _FOUND if x != "ctc"), "ctc")
}
HeadName = Annotated[str, Range(f"one of {', '.join(HEADS)}", lambda name: name in HEADS)]


def heads_of(model: SpeechModel) -> dict[str, Head]:
    """The model's heads by name, in the order of `HEADS`."""
    return {name: HEADS[name](model.get_submodule(name)) for name in model.heads}


def choose_head(model: SpeechModel, name: str | None) -> Head:
    """The head called `name`, or else the model's first."""
    if name is not None and name not in model.heads:
        raise UserError(f"This model has no {name} head. Choose {' or '.join(model.heads)}.")
    return heads_of(model)[name or model.heads[0]]


def default_aligner(heads: dict[str, Head]) -> Head | None:
    """The one of a model's `heads` that does forced alignment, if any gives times."""
    able = [head for head in heads.values() if head.gives_times]
    return max(able, key=lambda head: head.alignment_priority, default=None)


def shortest_token_seconds(model: SpeechModel) -> float | None:
    """A frame's length if a head of `model` needs a frame for each token, as CTC does."""
    is_limited = any(head.one_token_a_frame for head in heads_of(model).values())
    return model.frame_seconds if is_limited else None


def token_tables() -> list[str]:
    """The names of the weights with a row for each token, then blank's, and then any others."""
    return [f"{name}.{weight}" for name, kind in HEADS.items() for weight in kind.by_token]
