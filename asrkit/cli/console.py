"""Each command's argument parser, and the checks of an output's name."""

import argparse
from pathlib import Path
from typing import NoReturn

from asrkit.errors import UserError
from asrkit.files import AUDIO_SUFFIXES, MODEL_SUFFIXES, expand_home


def user_path(text: str) -> Path:
    """The type of a path argument. No shell expands the `~` of `--output=~/x`."""
    return Path(expand_home(text))


def refuse_to_overwrite(output: Path, inputs: list[str]) -> None:
    if output.is_dir():
        raise UserError(f"{output}: this is a folder. Give the name of a file to write.")
    given, target = [user_path(path).resolve() for path in inputs], output.resolve()
    is_text = target.suffix.lower() in (".txt", ".json", ".jsonl")
    if target in given or (target.parent in given and target.exists() and not is_text):
        raise UserError(f"{output}: this is one of the inputs. Give the output another name.")
    if target.name.lower().endswith(AUDIO_SUFFIXES + MODEL_SUFFIXES):
        raise UserError(
            f"{output}: the output is text, and this names audio or a model. Rename it."
        )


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
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")
