"""The self-test of a fast path: it must agree with the plain one, and be no slower."""

import logging
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from asrkit.errors import UserError, first_line

log = logging.getLogger(__name__)

Job = Callable[[], object]
Results = Mapping[str, Tensor]
TOLERANCE = 1e-3  # of a result's own norm
FLOOR, NOISE_FLOOR = 1e-5, 1e-2  # of the largest result's
# The fast paths also save memory and waits, which a clock on an idle GPU does not show.
MARGIN = 1.25
ROUNDS, CALLS = 3, 3  # the first round loads kernels


def passes(name: str, self_test: Callable[[], None], *, required_by: str | None = None) -> bool:
    """Run `self_test`. A failure is one warning, or an error if a key has asked for the path."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            self_test()
    except Exception as error:  # compilers and drivers fail with errors of every kind
        cause = f"{type(error).__name__}: {first_line(error)}"
        if required_by:
            raise UserError(
                f"{required_by} needs {name}, whose self-test failed ({cause}). Leave that key out."
            ) from error
        log.warning(f"Training goes on without {name}, whose self-test failed ({cause}).")
        return False
    return True


def compare(
    fast: Results,
    exact: Results,
    plain: Results | None = None,
    factor: float = 1,
    tolerance: float = TOLERANCE,
) -> None:
    """Raise unless `fast` is near `exact`, or at most `factor` times as far from it as `plain`."""
    norms = {name: float(x.float().norm()) for name, x in exact.items()}
    for name, x in exact.items():
        error, usual = (float((own[name].float() - x).norm()) for own in (fast, plain or exact))
        # Some gradients, as of a bias before a batch norm, are nothing but rounding.
        floor = (NOISE_FLOOR if usual > norms[name] else FLOOR) * max(norms.values())
        if not error <= factor * usual + tolerance * norms[name] + floor:
            raise ArithmeticError(f"{name} is off by {error:.1e} in {norms[name]:.1e}")


def race(fast: Job, plain: Job, device: torch.device) -> None:
    """Raise if `fast` is clearly the slower."""
    if loss := slower_by(*milliseconds(device, fast, plain)):
        raise TimeoutError(loss)


def slower_by(fast: float, plain: float) -> str:
    """Both times, if `fast` is clearly the longer."""
    times = f"it took {fast:.2f} ms, and the plain path {plain:.2f} ms"
    log.debug("In a self-test, %s.", times)
    return times if fast > MARGIN * plain else ""


def milliseconds(device: torch.device, *jobs: Job) -> list[float]:
    """Each job's best time. They take turns, and calls are queued in a row, as in a step."""
    wait = torch.get_device_module(device).synchronize

    def timed(job: Job) -> float:
        wait(device)
        started = time.perf_counter()
        for _ in range(CALLS):
            job()
        wait(device)
        return 1e3 * (time.perf_counter() - started) / CALLS

    rounds = [[*map(timed, jobs)] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]
