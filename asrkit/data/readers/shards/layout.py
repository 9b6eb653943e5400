"""Find the shards in a dataset's folder, and keep its splits apart."""

import logging
import re
from collections.abc import Callable, Iterator
from itertools import islice

from asrkit.data.storage.paths import AnyPath
from asrkit.data.storage.tar import TAR_SUFFIXES
from asrkit.errors import UserError
from asrkit.files import AUDIO_SUFFIXES

log = logging.getLogger(__name__)

SHARD_SUFFIXES = (".parquet", *TAR_SUFFIXES)
MAX_DEPTH = 3  # as in data/CONFIG/SPLIT/
MAX_FOLDERS = 1000
_SHOWN = 8
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|test(ing)?|dev|val|valid|validation|eval)(?![a-z])")
_NAME = re.compile(
    r"(?P<stem>.*?)(?P<number>\d+(-of-(?P<count>\d+)(-[0-9a-f]+)?)?)?"
    r"(?P<suffix>\.(parquet|tar|tar\.gz|tgz))",
    re.IGNORECASE | re.DOTALL,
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
    name = _NAME.fullmatch(shards[0].name)
    if name and name["count"] and len(shards) < int(name["count"]):
        log.warning(
            f"{folder} holds {len(shards):,} of its {int(name['count']):,} shards. If that is not "
            "meant, copy the others."
        )
    return [*map(str, shards)]


def splits_of(shards: list[AnyPath]) -> list[str]:
    return [*dict.fromkeys(map(_pattern_of, shards))]


def several_splits(folder: AnyPath, names: list[str]) -> UserError:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    listed = ", ".join(f"'{name}'" for name in names[:_SHOWN])
    return UserError(
        f"{folder}: this folder holds several splits or subsets. Give one of them, or a pattern "
        f"with * for several: {listed}{more}."
    )


def _pattern_of(shard: AnyPath) -> str:
    """What names the shard's split."""
    name = _NAME.fullmatch(shard.name)
    if name is None or name["stem"] == "metadata":  # an audiofolder's
        return str(shard)
    if not (name["count"] or _SPLIT.search(name["stem"].lower())):
        return f"{shard.parent}/*{name['suffix']}"
    return f"{shard.parent}/{name['stem']}{'*' if name['number'] else ''}{name['suffix']}"
