"""The rows of a lhotse manifest in YAML, one at a time, since it may be too large to hold."""

import base64
import json
import re
from collections.abc import Iterator

import yaml

from asrkit.data.readers.json_rows import Row
from asrkit.data.readers.lines import read_lines
from asrkit.data.records import Problem
from asrkit.data.storage.paths import as_path
from asrkit.errors import first_line
from asrkit.plain_yaml import FAST_LOADER, load_yaml

YAML_SUFFIXES = (".yaml", ".yml", ".yaml.gz", ".yml.gz")
_ITEM = re.compile(r"-(\s|$)")
_NOT_CONTENT = ("#", "---", "...", "%")


def is_yaml(path: str) -> bool:
    return as_path(path).name.lower().endswith(YAML_SUFFIXES)


def read_yaml_rows(path: str) -> Iterator[Row | Problem]:
    """As JSON would give them, with bytes in base64."""
    first, lines = 0, list[str]()
    for entry in read_lines(path, strip=False):
        if isinstance(entry, Problem):
            yield entry
            continue
        number, line = entry
        if lines and _ITEM.match(line):
            yield from _parse(path, first, lines)
            lines = []
        if lines or not line.startswith(_NOT_CONTENT):
            first = first if lines else number
            lines += [""] * (number - first - len(lines)) + [line]  # a text may hold blank lines
    if lines:
        yield from _parse(path, first, lines)


def _parse(path: str, line: int, lines: list[str]) -> Iterator[Row | Problem]:
    try:
        items = json.loads(json.dumps(load_yaml("\n".join(lines), FAST_LOADER), default=_as_text))
    except (yaml.YAMLError, TypeError) as error:
        cause = getattr(error, "problem", None) or first_line(error)
        yield Problem(
            path, line, None, f"this is not usable YAML ({cause}). Save it as JSON Lines."
        )
        return
    for item in items if isinstance(items, list) else [None]:
        reason = "this is not an item of a lhotse manifest. Write the file with lhotse's to_file."
        yield (line, item) if isinstance(item, dict) else Problem(path, line, None, reason)


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
