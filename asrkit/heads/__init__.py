"""One file a kind of head. Other code goes through `HEADS` and `heads_of`, never by name."""

from asrkit.heads.base import Head
from asrkit.heads.ctc import Ctc
from asrkit.heads.transducer import Rnnt
from asrkit.nn.model import SpeechModel

# The order is that in which they are built, and the first that a model has is its default.
HEADS: dict[str, type[Head]] = {kind.name: kind for kind in (Rnnt, Ctc)}
# The weights with a row for each token, then blank's, and then any others.
BY_TOKEN = tuple(f"{name}.{weight}" for name, kind in HEADS.items() for weight in kind.by_token)


def heads_of(model: SpeechModel) -> dict[str, Head]:
    """By name, the default first."""
    return {name: HEADS[name](model.get_submodule(name)) for name in model.heads}
