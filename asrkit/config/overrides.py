"""Fix KEY=VALUE arguments that Hydra's grammar would reject or misread."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from itertools import groupby, pairwise
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, ListConfig, OmegaConf, read_write

from asrkit.config.interpolation import is_malformed, literal, names_nothing, unresolved
from asrkit.errors import UserError
from asrkit.files import AUDIO_SUFFIXES, MODEL_SUFFIXES, expand_home
from asrkit.settings import TARGET
from asrkit.urls import redacted

DATA_KEYS = {"data.train", "data.val", "data.augment.noise", "data.augment.reverb"}
MODEL_KEY = "finetune.model"
DECODING_FILES = {"decoding.lm", "decoding.boost", "scoring.substitutions"}
TOKENIZER_FILES = {"tokenizer.path", "tokenizer.lexicon"}
PATH_KEYS = {"run_dir", "data.cache_dir", MODEL_KEY, *DATA_KEYS, *TOKENIZER_FILES, *DECODING_FILES}
NUMBER = re.compile(r"(\d+)")
OVERRIDE = re.compile(r"(?P<prefix>\+{0,2}|~)(?P<key>[A-Za-z_][\w./@-]*)=(?P<value>.*)", re.DOTALL)
# An item is quoted, or runs to the next comma that is not inside braces.
LIST_ITEM = re.compile(r"""\s*('[^']*'|"[^"]*"|(?:\{[^{}]*\}|[^,])+)\s*""")


def override_key(argument: str) -> str | None:
    """The KEY of KEY=VALUE, without Hydra's prefix, or None for any other argument."""
    match = OVERRIDE.fullmatch(argument)
    return match["key"] if match else None


def is_override(word: str) -> bool:
    """Whether `word` is KEY=VALUE and not a file with = in its name."""
    key = override_key(word)
    if key is None or "/" in key or exists(word):
        return False
    return "." in key or not word.lower().endswith(AUDIO_SUFFIXES + MODEL_SUFFIXES)  # epoch=3.ckpt


def is_argument_of_target(key: str, given: Collection[str | None]) -> bool:
    """The keys of a class that the user has chosen are in no config file, so they need no `+`."""
    if re.match(r"trainer\.(callbacks|logger|profiler)\.", key):
        return True
    section, dot, _ = key.partition(".")
    is_chosen = f"{section}.{TARGET}" in given or (section == "logger" and section in given)
    return bool(dot) and section in ("optim", "schedule", "logger") and is_chosen


def fix_overrides(overrides: Sequence[str], *, sweeping: bool = False) -> list[str]:
    """The shell's words in Hydra's grammar. While `sweeping`, commas separate jobs' paths."""
    given = {override_key(override) for override in overrides}
    for override in overrides:  # now, since Hydra stores and prints a sweep's overrides
        refuse_credentials(override_key(override), override)
    return [fix_override(override, given, sweeping) for override in join_expanded(overrides)]


def refuse_credentials(key: str | None, value: object) -> None:
    if key in DATA_KEYS and redacted(str(value)) != str(value):
        raise UserError(
            f"{key} has a URL with a password or a query, which the run would store in its config "
            "and checkpoints. Give credentials in the environment or in ~/.netrc, or list signed "
            "URLs in a manifest."
        )


def join_expanded(overrides: Sequence[str]) -> list[str]:
    """A shell makes `data.train=a_{0..3}.tar` four overrides, of which Hydra keeps the last.

    So neighbours that differ only in one number become a pattern again.
    """
    joined = []
    for _, run in groupby(overrides, lambda word: NUMBER.split(word)[::2]):
        words = list(run)
        parts = [list(dict.fromkeys(each)) for each in zip(*map(NUMBER.split, words), strict=True)]
        if override_key(words[0]) in DATA_KEYS and sum(len(part) > 1 for part in parts) == 1:
            words = ["".join(p[0] if len(p) == 1 else f"{{{','.join(p)}}}" for p in parts)]
        joined += words
    for first, second in pairwise(joined):
        key = override_key(first)
        if key in DATA_KEYS and key == override_key(second) and first != second:
            raise UserError(
                f"{key} is given twice in a row. For several corpora write {key}=[a,b]."
            )
    return joined


def fix_override(argument: str, given: Collection[str | None] = (), sweeping: bool = False) -> str:
    match = OVERRIDE.fullmatch(argument)
    if match is None:
        return argument
    prefix, key, value = match.groups()
    if key in ("experiment", "logger") and value == "null":
        return f"~{key}"  # Hydra takes no null for a group
    if "." in key and (prefix == "+" or (not prefix and is_argument_of_target(key, given))):
        prefix = "++"  # whether a config file happens to list the key is not the user's concern
    if key in (*PATH_KEYS, "tokenizer.pieces") and value != "null":
        value = quote_paths(value, sweeping, key in (*DATA_KEYS, "tokenizer.pieces"))
    return f"{prefix}{key}={value}"


def quote_paths(value: str, sweeping: bool, takes_list: bool) -> str:
    if not exists(value) and not is_quoted(value):
        if takes_list and value.startswith("[") and value.endswith("]"):
            lists = re.split(r"\]\s*,\s*\[", value[1:-1]) if sweeping else [value[1:-1]]
            return ",".join(f"[{quote_items(items)}]" for items in lists)
        if sweeping:
            return quote_items(value)
    return quote_path(value)


def quote_items(items: str) -> str:
    return ",".join(quote_path(item.strip()) for item in LIST_ITEM.findall(items))


def quote_path(path: str) -> str:
    if is_quoted(path):
        return path
    if path.startswith("~/"):  # Hydra makes a sweep's folder itself
        path = expand_home(path)
    if is_plain_path(path):
        path = literal(path)
    return QuotedString(path, Quote.single).with_quotes()


def is_plain_path(path: str) -> bool:
    """Whether it is clear, even before the config is composed, that `path` interpolates nothing."""
    return "${" not in path or exists(path) or is_malformed(path)


def keep_literal_paths(config: DictConfig, given: Collection[str | None]) -> None:
    """Escape each path that exists as it is written, or is `given` with a `${x}` that names no key.

    `runs/${seed}` and `${oc.env:HOME}` are still interpolated.
    """

    def kept(path: Any, key: str) -> Any:
        if isinstance(path, list):
            return [kept(item, key) for item in path]
        if not isinstance(path, str) or "${" not in path:
            return path
        if exists(path) or (key in given and names_nothing(path, config.keys())):
            return literal(path)
        return path

    for key, value in unresolved(config).items():
        if key in PATH_KEYS and (escaped := kept(value, key)) != value:
            with read_write(config):
                OmegaConf.update(config, key, escaped)


def to_config_value(value: Any, key: str = "") -> Any:
    """A Python value as OmegaConf can hold it. A path is a name, never an interpolation."""
    if isinstance(value, Mapping):
        return {name: to_config_value(x, f"{key}.{name}".lstrip(".")) for name, x in value.items()}
    if isinstance(value, list | tuple | ListConfig):
        return [to_config_value(item, key) for item in value]
    is_path = isinstance(value, str) and key in PATH_KEYS and is_plain_path(value)
    if is_path or isinstance(value, os.PathLike):
        return literal(os.fspath(value))
    if isinstance(value, timedelta):
        hours, seconds = divmod(value.seconds, 3600)
        return f"{value.days:02}:{hours:02}:{seconds // 60:02}:{seconds % 60:02}"
    if key.endswith(TARGET) and hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    value = value.tolist() if hasattr(value, "tolist") else value  # numpy's numbers
    if not isinstance(value, str | int | float | list | None):
        raise UserError(
            f"{key} cannot be this {type(value).__name__}. Give a plain value, or a file's path. "
            "Callbacks and loggers go in the arguments callbacks= and loggers=."
        )
    return value


def is_quoted(value: str) -> bool:
    return len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" and not exists(value)


def exists(path: str) -> bool:
    return os.path.exists(expand_home(path))  # noqa: PTH110 (pathlib raises for a long value)
