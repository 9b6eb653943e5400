"""The terminal: logs on standard error, and each command's argument parser."""

import argparse
import logging
import re
import sys
from typing import NoReturn

from tqdm import tqdm

from asrkit.errors import UserError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # Messages quote users' text, which must not be able to drive the terminal.
        message = CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], record.getMessage())
        tqdm.write(label + message, file=sys.stderr)  # above a progress bar, not through it


def log_to_stderr() -> None:
    logger = logging.getLogger("asrkit")
    logger.setLevel(logging.DEBUG)  # a run's log file takes more than the screen does
    logger.propagate = False
    if not any(isinstance(handler, StderrHandler) for handler in logger.handlers):
        logger.addHandler(StderrHandler(logging.INFO))


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, usage: str | None = None) -> None:
        super().__init__(
            prog=f"asrkit {command}",
            usage=usage and f"%(prog)s {usage}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")
