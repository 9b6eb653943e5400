"""Select a loss's back end, and run its self-test before training relies on it."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import torch

from asrkit.errors import UserError, did_you_mean, first_line

logger = logging.getLogger(__name__)

PREFERRED = {"cpu": "numba", "cuda": "cuda"}  # by device type; any other uses torch


class Selectable:
    name: str
    fallback_reason: str | None = None  # why the device's preferred back end is not in use


Backend = TypeVar("Backend", bound=Selectable)


class Selector(Generic[Backend]):
    """`self_test` raises if a back end fails, or disagrees with the one called torch."""

    def __init__(
        self,
        loss: str,
        loaders: dict[str, Callable[[torch.device], Backend]],
        self_test: Callable[[Backend, torch.device], None],
    ) -> None:
        self.loss, self.loaders, self.self_test = loss, loaders, self_test
        self._best, self._named = cache(self._load_best), cache(self._load)

    def __call__(self, device: torch.device, name: str = "auto") -> Backend:
        """A back end that has passed its self-test on `device`, the same object at every call.

        "auto" falls back to torch with one warning. A back end asked for by name raises instead.
        """
        names = ["auto", *self.loaders]
        if name not in names:
            raise UserError(
                f"There is no {self.loss} back end {name!r}. "
                f"Choose from {', '.join(names)}.{did_you_mean(str(name), names)}"
            )
        device = torch.empty(0, device=device).device  # "cuda" and "cuda:0" are one device
        return self._best(device) if name == "auto" else self._named(device, name)

    def _load_best(self, device: torch.device) -> Backend:
        name = PREFERRED.get(device.type, "torch")
        try:
            return self._named(device, name)
        except UserError as error:
            fallback = self.loaders["torch"](device)
            reason = fallback.fallback_reason = _failure(name, device, error.__cause__ or error)
            logger.warning("The %s will use its slower torch back end: %s.", self.loss, reason)
            return fallback

    def _load(self, device: torch.device, name: str) -> Backend:
        try:
            backend = self.loaders[name](device)
            if name != "torch":
                self.self_test(backend, device)
        except Exception as error:  # compilers and drivers fail with errors of every kind
            raise UserError(
                f"The {self.loss} cannot start: {_failure(name, device, error)}. "
                "Choose the back end auto or torch."
            ) from error
        return backend


def _failure(name: str, device: torch.device, error: BaseException) -> str:
    return f"the {name} back end failed on {device} ({type(error).__name__}: {first_line(error)})"
