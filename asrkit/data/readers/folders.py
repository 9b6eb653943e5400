"""What the readers of folders share: which files are manifests, and which shards go unused."""

import logging
from collections.abc import Iterable

from asrkit.data.records import Items, Utterance
from asrkit.data.storage.paths import AnyPath

log = logging.getLogger(__name__)

MANIFEST_SUFFIXES = (".jsonl.gz", ".jsonl", ".json.gz", ".json")


def in_order(files: Iterable[AnyPath]) -> list[AnyPath]:
    return sorted(files, key=str)


def manifests_like(folder: AnyPath, pattern: str) -> list[AnyPath]:
    """Without what lies beside them: lhotse's `.idx`, an editor's swap files, backups."""
    files = in_order(folder.glob(pattern))
    return [f for f in files if f.name.endswith(MANIFEST_SUFFIXES) and not f.name.startswith(".")]


def warn_of_unused(items: Items, archives: Iterable[str]) -> Items:
    """Pass `items` on. If all are usable, name the archives in which none has its audio."""
    unused = set(archives)
    for item in items:
        if isinstance(item, Utterance) and not (item.features or item.cut):
            unused.discard(item.audio)
        else:  # stored features need no audio, and a whole cut may have several sources
            unused.clear()
        yield item
    if unused:
        others = f" (nor in {len(unused) - 1:,} more)" if len(unused) > 1 else ""
        log.warning(
            f"No row has its audio in {min(unused)}{others}. If that is not meant, copy the set's "
            "manifests again."
        )
