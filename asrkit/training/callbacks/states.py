"""The states of a user's callbacks and loss terms, as `last.ckpt` holds them."""

import io
import logging
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import Timer

from asrkit.errors import UserError
from asrkit.training.objective import Objective

log = logging.getLogger(__name__)


class CallbackStates:
    """Saved states wait until the callbacks' `setup` has run, as they do in Lightning."""

    def __init__(self, callbacks: Sequence[Callback], saved: dict[str, Any]) -> None:
        # A time limit is for one command, so a Timer starts afresh.
        self.callbacks = {x.state_key: x for x in callbacks if not isinstance(x, Timer)}
        self.pending: dict[str, Any] | None = saved
        if orphans := saved.keys() - self.callbacks.keys():
            log.warning(
                f"The run was started with the callback {min(orphans)}, which is not given now. "
                "Its state will be dropped."
            )

    def load(self) -> None:
        for key, state in (self.pending or {}).items():
            if key in self.callbacks:
                self.callbacks[key].load_state_dict(state)
        self.pending = None

    def state_dict(self) -> dict[str, Any]:
        if self.pending is not None:
            return self.pending
        states = {key: callback.state_dict() for key, callback in self.callbacks.items()}
        for key, state in states.items():
            refuse_unloadable(state, f"The state of the callback {key}")
        return {key: state for key, state in states.items() if state}


def serialized(state: Any) -> bytes:
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def refuse_unloadable(state: Any, what: str) -> None:
    """`last.ckpt` is read without running code, so one foreign object would lose all of it."""
    try:
        torch.load(io.BytesIO(serialized(state)), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UserError(
            f"{what} cannot go into last.ckpt, which holds only tensors, Python's numbers and "
            "text, and lists and dicts of those. Convert the rest, such as NumPy's values."
        ) from error


def loss_term_states(objective: Objective) -> dict[str, Any]:
    states = {name: module.state_dict() for name, module in objective.modules.items()}
    return {
        name: {"weight": weight, "state": states.get(name, {})}
        for name, (weight, _) in objective.user_terms.items()
    }


def load_loss_terms(objective: Objective, saved: dict[str, Any], run_dir: object) -> None:
    before = {name: entry["weight"] for name, entry in saved.items()}
    after = {name: weight for name, (weight, _) in objective.user_terms.items()}
    advice = "Undo that to resume it, or give this run another run_dir."
    if [*before.items()] != [*after.items()]:  # the optimiser's state goes by their order
        raise UserError(
            f"{run_dir} holds a different run: its loss_terms were {before or 'none'}, and are "
            f"now {after or 'none'}. {advice}"
        )
    for name, entry in saved.items():
        try:
            objective.modules.get(name, torch.nn.Module()).load_state_dict(entry["state"])
        except RuntimeError as error:
            raise UserError(
                f"{run_dir} holds a different run: its loss term {name} had other parameters. "
                f"{advice}"
            ) from error
