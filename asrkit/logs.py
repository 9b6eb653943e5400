"""asrkit's log on standard error."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asrkit.urls import redacted

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # late, since it is half of the time that --help takes

        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # Above a progress bar, not through it.
        tqdm.write(label + printable(record.getMessage()), file=sys.stderr)


def printable(text: str) -> str:
    """Messages quote users' text, which must not drive the terminal or show a secret."""
    return CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], redacted(text))


def as_json(value: Any) -> str:
    """With letters as they are."""
    return escape_controls(json.dumps(value, ensure_ascii=False))


def escape_controls(text: str) -> str:
    """For JSON, in which `json` has left the control characters above 31."""
    return CONTROL_CHARACTERS.sub(lambda match: json.dumps(match[0])[1:-1], text)


def log_to_stderr(level: int = logging.INFO) -> None:
    """Show the messages of `level` and above, but never those for debugging."""
    logger = logging.getLogger("asrkit")
    logger.setLevel(logging.DEBUG)  # a run's log file takes more than the screen does
    logger.propagate = False
    if not any(isinstance(handler, StderrHandler) for handler in logger.handlers):
        logger.addHandler(StderrHandler(max(level, logging.INFO)))


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """As `log_to_stderr`, for one call from Python. A level that the caller has set is heeded."""
    logger = logging.getLogger("asrkit")
    level, propagate, handlers = logger.level, logger.propagate, list(logger.handlers)
    if not handlers:
        logger.addHandler(StderrHandler(max(level, logging.INFO)))
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.propagate, logger.handlers[:] = propagate, handlers
