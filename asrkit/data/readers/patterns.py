"""Brace patterns, by which NeMo and WebDataset name many shards at once."""

import math
import os.path
import re
from itertools import product

from asrkit.errors import UserError

MAX_PATHS = 100_000
# NeMo also writes the braces as _OP_ and _CL_, which no shell expands.
_GROUP = re.compile(r"(?:\{|_OP_)(\d{1,12}\.\.\d{1,12}|[^{},]*(?:,[^{},]*)+)(?:\}|_CL_)")


def expand_braces(path: str) -> list[str]:
    """`a{08..10}` gives a08, a09 and a10, and `{a,b}` a and b. A path that exists is itself."""
    if os.path.lexists(path):
        return [path]
    parts = _GROUP.split(path)  # literal text and groups, in turn
    choices = [_choices(part) if n % 2 else [part] for n, part in enumerate(parts)]
    if math.prod(map(len, choices)) > MAX_PATHS:
        raise UserError(f"{path}: the pattern names over {MAX_PATHS:,} files. Narrow it.")
    return ["".join(chosen) for chosen in product(*choices)]


def _choices(group: str) -> list[str]:
    if "," in group:
        return group.split(",")
    first, last = group.split("..")
    low, high = sorted((int(first), int(last)))
    width = len(first) if first.startswith("0") else 0
    return [str(number).zfill(width) for number in range(low, high + 1)[: MAX_PATHS + 1]]
