"""`train.log`, which also gets what was logged before the run had a folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path

from asrkit.errors import Preempted, UserError
from asrkit.logs import printable


class _File(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        """Later lines are indented, so that users' text cannot pass for a record."""
        return "\n  ".join(printable(super().format(record)).splitlines())

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by whatever must be saved next."""

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class LogFile(MemoryHandler):
    def __init__(self) -> None:
        super().__init__(capacity=1)  # with no target it keeps every record; with one, none

    def start_writing(self, path: Path) -> None:
        file = _File(path, encoding="utf-8", errors="backslashreplace")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.setTarget(file)
        self.flush()


@contextmanager
def capture_log() -> Iterator[LogFile]:
    logger, handler = logging.getLogger("asrkit"), LogFile()
    logger.addHandler(handler)
    try:
        yield handler
    except Exception as error:
        # For the file alone: the command line shows the error itself.
        logger.debug("Stopped: %s", error, exc_info=not isinstance(error, UserError | Preempted))
        raise
    finally:
        logger.removeHandler(handler)
        if handler.target is not None:
            handler.target.close()
