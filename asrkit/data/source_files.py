"""The files on which the rows of DATA depend."""

import json
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from more_itertools import consume

from asrkit.data.options import ReadOptions
from asrkit.data.readers import tarred
from asrkit.data.readers.audio_files import has_audio_suffix
from asrkit.data.readers.detect import folder_reader, is_input_cfg, is_shard_list
from asrkit.data.readers.folders import MANIFEST_SUFFIXES
from asrkit.data.readers.lhotse import sets as lhotse_sets
from asrkit.data.readers.lhotse.rows import objects_with
from asrkit.data.readers.peers import audiofolder, input_cfg
from asrkit.data.readers.shards import layout, webdataset
from asrkit.data.records import Utterance
from asrkit.data.storage.paths import AnyPath, RemotePath, as_path
from asrkit.data.storage.patterns import expand
from asrkit.data.stored_features import storage_of
from asrkit.errors import UserError
from asrkit.urls import is_url

_WORTH_A_LISTING = 16  # files at a URL, each of which would otherwise take a request


def source_files(path: str, options: ReadOptions | None = None) -> list[AnyPath]:
    """All but plain audio files. Faulty DATA gives what was found before the fault."""
    options = options or ReadOptions(strict=True)
    found: set[AnyPath] = set()
    with suppress(OSError, ValueError):
        for file in _behind(expand(path), options):
            found.add(file)
    return sorted(found, key=str)


def audio_files(row: Utterance) -> list[str]:
    """What may name a file that the row's audio is made from: in a command, that is any word."""
    sources = [(row.audio, row.is_command)]
    if row.cut:
        cut = json.loads(row.cut)
        sources = [(x["source"], x.get("type") == "command") for x in objects_with("source", cut)]
        sources += map(storage_of, objects_with("storage_type", cut))
    return [x for text, is_command in sources for x in (_words(text) if is_command else [text])]


def _words(command: str) -> list[str]:
    """Without URLs, which only the command may know how to reach."""
    words = command.split()
    with suppress(ValueError):  # a shell's comment may hold a lone quote
        words = shlex.split(command)
    return [word for word in words if not is_url(word)]


def files_of_set(folder: AnyPath) -> list[AnyPath]:
    """The buckets' files, the metadata or the shards that a folder stands for."""
    if folder_reader(folder):
        return []
    if buckets := tarred.buckets_in(folder):
        return [file for bucket in buckets for file in _files_in(bucket)]
    return audiofolder.dataset_files(folder)


def _behind(paths: list[str], options: ReadOptions) -> Iterator[AnyPath]:
    if len(paths) >= _WORTH_A_LISTING and isinstance(first := as_path(paths[0]), RemotePath):
        consume(first.parent.iterdir())
    archives_in = cache(lambda folder: [*folder.glob("*.tar")])
    for path in filter(None, paths):
        location = as_path(input_cfg.split_number(path)[0])
        if isinstance(location, RemotePath):
            location.entry()  # so that a denial is reported of DATA
        if location.is_dir():
            yield from _files_in(location)
            yield from files_of_set(location)
        elif location.is_file():
            yield location
            if layout.is_shard(location) or has_audio_suffix(location.name):
                continue
            yield lhotse_sets.partner_of(location)
            if _may_have_archives(location):
                yield from archives_in(tarred.folder_of(location))
            with suppress(UserError):
                yield from _listed_in(path, options)
    yield from tarred.manifests_of(paths).values()


def _may_have_archives(manifest: AnyPath) -> bool:
    """A folder at a URL may be huge, and is listed only for a manifest with NeMo's name."""
    return not isinstance(manifest, RemotePath) or manifest.name.startswith(tarred.MANIFEST)


def _listed_in(path: str, options: ReadOptions) -> Iterator[AnyPath]:
    if is_input_cfg(path):
        for entry in input_cfg.read_entries(path, options):
            yield from map(as_path, entry.parents)
            for written in filter(None, (x for source in entry.sources for x in source)):
                with suppress(UserError):
                    paths = [x for x in entry.paths(written) if not is_input_cfg(x)]
                    yield from _behind(paths, options)
    elif not as_path(path).name.endswith(MANIFEST_SUFFIXES) and is_shard_list(path):
        shards = webdataset.listed_shards(path, options)
        yield from _behind([x for x in shards if layout.is_shard(as_path(x))], options)


def _files_in(folder: AnyPath) -> list[AnyPath]:
    files = [*folder.iterdir(), *folder.glob(f"{tarred.SHARDED_MANIFESTS}/*")]
    return [file for file in files if not has_audio_suffix(file.name) and file.is_file()]
