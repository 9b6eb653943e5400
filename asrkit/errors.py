"""asrkit's exceptions, their exit codes, and help in wording them."""

import difflib
from collections.abc import Iterable

from asrkit.urls import redacted

# Exit codes. A broken job is one in which a rank died, stalled or crashed.
USER_ERROR, BROKEN_JOB, INTERRUPTED, BROKEN_PIPE = 2, 70, 130, 141


class UserError(Exception):
    """Bad input. The message gives the place, the cause and the remedy.

    The command line prints it without a traceback and exits with code 2.
    """

    def __str__(self) -> str:
        return redacted(super().__str__())


class Preempted(Exception):
    """A signal stopped the run after it had saved. The same call or command resumes it.

    The command line exits with `CODE`, 75, on which a Slurm script requeues the job.

    Args:
        message: What the command line prints.
    """

    CODE = 75
    MESSAGE = "Stopped by a signal. Run the same command to resume."

    def __init__(self, message: str = MESSAGE) -> None:
        super().__init__(message)


class JobFailed(RuntimeError):
    """A rank crashed, died or stalled. The message has its traceback, or each rank's stack.

    The command line prints it and exits with code 70.
    """


# The exception that each exit code of a rank becomes in the process that started it.
ERRORS: dict[int, type[BaseException]] = {
    USER_ERROR: UserError,
    BROKEN_JOB: JobFailed,
    Preempted.CODE: Preempted,
    INTERRUPTED: KeyboardInterrupt,
    BROKEN_PIPE: BrokenPipeError,
}


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known word nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """A library's reason for an error, short enough to quote in our own message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
