"""Each command's argument parser."""

import argparse
from pathlib import Path
from typing import NoReturn

from asrkit.errors import UserError
from asrkit.files import expand_home


def user_path(text: str) -> Path:
    """The type of a path argument. No shell expands the `~` of `--output=~/x`."""
    return Path(expand_home(text))


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, usage: str | None = None) -> None:
        super().__init__(
            prog=f"asrkit {command}",
            usage=usage and f"%(prog)s {usage}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def add_trust_code(self) -> None:
        meaning = "let a model name classes outside asrkit"
        self.add_argument("--trust-code", action="store_true", help=meaning)

    def error(self, message: str) -> NoReturn:
        if "." not in message.split()[0]:  # a key keeps its case
            message = message[0].upper() + message[1:]
        raise UserError(f"{message}. See `{self.prog} --help`.")
