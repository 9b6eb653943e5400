"""Choose parts of a model by name."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from asrkit.errors import UserError, did_you_mean
from asrkit.training.config import as_list


def matching(patterns: str | list[str], names: Collection[str], key: str) -> set[str]:
    """A pattern is a name or its first parts, with the shell's wildcards. Each must match."""
    chosen = set()
    for pattern in as_list(patterns):
        found = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not found:
            starts = {".".join(n.split(".")[:depth]) for n in names for depth in range(1, 5)}
            outline = sorted(start for start in starts if start.count(".") < 2)
            raise UserError(
                f"{key}: {pattern} matches nothing.{did_you_mean(pattern, starts)} "
                f"Names start with {', '.join(outline)}."
            )
        chosen |= found
    return chosen
