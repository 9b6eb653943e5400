"""Find the shards in a dataset's folder, and keep its splits apart."""

import logging
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from itertools import islice

from more_itertools import longest_common_prefix, map_reduce

from asrkit.data.storage.paths import AnyPath
from asrkit.data.storage.tar import TAR_SUFFIXES
from asrkit.errors import UserError
from asrkit.files import AUDIO_SUFFIXES

log = logging.getLogger(__name__)

SHARD_SUFFIXES = (".parquet", *TAR_SUFFIXES)
MAX_DEPTH = 3  # as in data/CONFIG/SPLIT/
MAX_FOLDERS = 1000
_SHOWN = 8
# A split's word may run on, as in "testclean", or follow another, as in "libriTest".
_SPLIT = re.compile(r"((?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:train|test|dev|val|eval|other)")
_COUNT = re.compile(r"\d+-of-(?P<count>\d+)(-[0-9a-f]+(?![a-z]))*")  # the hub may add a hash
# A UUID, a hash or a number.
_SERIAL = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![a-z0-9])[0-9a-f]{6,}(?![a-z0-9])|\d+"
)


def is_shard(file: AnyPath) -> bool:
    return file.name.lower().endswith(SHARD_SUFFIXES)


def files_under(folder: AnyPath, is_wanted: Callable[[AnyPath], bool]) -> list[AnyPath]:
    """Those in `folder`, or else in the folders below it."""

    def walk(parent: AnyPath, depth: int) -> Iterator[list[AnyPath]]:
        # Spark and Hadoop begin the names of their own files with "_".
        visible = (x for x in parent.iterdir() if not x.name.startswith((".", "_")))
        children = sorted((x for x in visible if not x.name.endswith(AUDIO_SUFFIXES)), key=str)
        yield (files := [x for x in children if is_wanted(x) and not x.is_dir()])
        for child in children if depth < MAX_DEPTH and not files else ():
            if child.is_dir():
                yield from walk(child, depth + 1)

    found = [*islice(walk(folder, 0), MAX_FOLDERS + 1)]
    if len(found) > MAX_FOLDERS and any(found):
        raise UserError(f"{folder}: it has over {MAX_FOLDERS:,} folders. Give one, or a pattern.")
    return [file for files in found for file in files]


def one_split(folder: AnyPath, shards: list[AnyPath]) -> list[str]:
    """Training on a test set must not happen unawares, so several splits are refused."""
    if len(splits := splits_of(shards)) > 1:
        raise several_splits(folder, splits)
    name = _COUNT.search(shards[0].name)
    if name and len(shards) < int(name["count"]):
        log.warning(
            f"{folder} holds {len(shards):,} of its {int(name['count']):,} shards. If that is not "
            "meant, copy the others."
        )
    return [*map(str, shards)]


def splits_of(shards: list[AnyPath]) -> list[str]:
    """For each split, a pattern that matches its shards and no others."""
    patterns = []
    for parent, names in map_reduce(shards, lambda x: str(x.parent), lambda x: x.name).items():
        is_split = any(_SPLIT.search(name) or _COUNT.search(name) for name in names)
        for pattern, own in map_reduce(names, _pattern_of if is_split else _kind_of).items():
            patterns.append(f"{parent}/{_narrowed(pattern, own, {*names} - {*own})}")
    return patterns


def several_splits(folder: AnyPath, names: list[str]) -> UserError:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    listed = ", ".join(f"'{name}'" for name in names[:_SHOWN])
    return UserError(
        f"{folder}: this folder holds several splits or subsets. Give one of them, or a pattern "
        f"with * for several: {listed}{more}."
    )


def _kind_of(name: str) -> str:
    suffix = next((x for x in SHARD_SUFFIXES if name.lower().endswith(x)), None)
    return f"*{name[-len(suffix) :]}" if suffix and not name.startswith("metadata.") else name


def _pattern_of(name: str) -> str:
    """With a * for what tells a split's shards apart."""
    return (_COUNT if _COUNT.search(name) else _SERIAL).sub("*", name)


def _narrowed(pattern: str, own: list[str], others: set[str]) -> str:
    head = "".join(longest_common_prefix(own))
    tail = "".join(longest_common_prefix(name[len(head) :][::-1] for name in own))[::-1]
    for tried in (pattern, f"{head}*{tail}" if own[1:] else head):
        if not any(fnmatchcase(name, tried) for name in others):
            return tried
    return f"{head}{{{','.join(name[len(head) :].removesuffix(tail) for name in own)}}}{tail}"
