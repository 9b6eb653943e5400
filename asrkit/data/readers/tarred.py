"""NeMo's tarred sets: `audio_N.tar` files, and one manifest for all or one for each."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PurePath

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.audio_files import has_audio_suffix
from asrkit.data.readers.folders import manifests_like, warn_of_unused
from asrkit.data.readers.json_rows import Json, read_json_rows
from asrkit.data.readers.nemo import read_rows
from asrkit.data.records import Items, Member, Problem, RowError
from asrkit.data.storage.paths import AnyPath, RemotePath, as_path
from asrkit.data.storage.tar import (
    ARCHIVES_CACHED,
    missing_member,
    unlisted_member,
    whole_members,
)
from asrkit.errors import UserError

MANIFEST = "tarred_audio_manifest"
SHARDED_MANIFESTS = "sharded_manifests"
_SHARD_NUMBER = re.compile(r"(\d+)\.tar$")
_BUCKET = re.compile(r"bucket(\d+)")
_VERSION = re.compile(rf"{MANIFEST}(?:_version_(\d+))?\.json")
_REPEAT = re.compile(r"-sub\d+(?=(\.\w+)?$)")  # marks a further row of the same member


def is_tarred_folder(folder: AnyPath) -> bool:
    return _whole_manifest(folder) is not None or (folder / SHARDED_MANIFESTS).is_dir()


def buckets_in(folder: AnyPath) -> list[AnyPath]:
    """The tarred sets that `--buckets_num` writes, from the shortest utterances to the longest."""
    numbers = {x: int(n[1]) for x in folder.glob("bucket*") if (n := _BUCKET.fullmatch(x.name))}
    return sorted(numbers, key=numbers.__getitem__) if any(map(is_tarred_folder, numbers)) else []


def is_tarred_manifest(path: str, row: Json) -> bool:
    file = as_path(path)
    if not (file.name.startswith(MANIFEST) or "shard_id" in row):
        return False
    own = folder_of(file) / f"audio_{row.get('shard_id')}.tar"  # a web server may list nothing
    return bool(archives_in(folder_of(file))) or (isinstance(own, RemotePath) and own.exists())


def folder_of(file: AnyPath) -> AnyPath:
    folder = file.absolute().parent
    return folder.parent if folder.name == SHARDED_MANIFESTS else folder


def archives_in(folder: AnyPath) -> dict[int, str]:
    """By shard number. Where there are other numbered archives too, `audio_N.tar` wins."""
    return by_number(sorted(folder.glob("[!.]*.tar"), key=lambda x: x.name.startswith("audio_")))


def by_number(archives: Iterable[AnyPath]) -> dict[int, str]:
    return {int(n[1]): str(f.absolute()) for f in archives if (n := _SHARD_NUMBER.search(f.name))}


def read_tarred_folder(path: str, options: ReadOptions) -> Items:
    if not (archives := archives_in(as_path(path))):
        raise UserError(f"{path}: this tarred set has no audio_N.tar files. Copy them here.")
    return warn_of_unused(_read_folder(as_path(path), archives, options), archives.values())


def _read_folder(folder: AnyPath, archives: dict[int, str], options: ReadOptions) -> Items:
    whole, sharded = _whole_manifest(folder), folder / SHARDED_MANIFESTS
    manifests = [whole] if whole else manifests_like(sharded, "manifest_*.json*")
    for manifest in manifests:
        yield from _read(str(manifest), archives, options)
    listed = {manifest.name.partition(".")[0] for manifest in manifests}
    for number, archive in archives.items():
        if not whole and f"manifest_{number}" not in listed:
            reason = f"this shard has lost its manifest. Copy it to {sharded}."
            yield Problem(archive, 0, None, reason)


def read_tarred_manifest(path: str, options: ReadOptions) -> Items:
    return _read(path, archives_in(folder_of(as_path(path))), options)


def manifests_of(archives: Iterable[str]) -> dict[str, AnyPath]:
    """The manifest that lies beside each archive, for those of a tarred set."""
    whole_of, is_sharded = lru_cache(_whole_manifest), lru_cache(lambda x: x.is_dir())
    found = {}
    for archive in archives:
        file = as_path(archive)
        if number := _SHARD_NUMBER.search(file.name):
            own = file.parent / SHARDED_MANIFESTS / f"manifest_{int(number[1])}.json"
            is_own = is_sharded(own.parent) and own.exists()
            if manifest := own if is_own else whole_of(file.parent):
                found[archive] = manifest
    return found


def read_nemo_tars(manifests: dict[str, AnyPath], _: str, options: ReadOptions) -> Items:
    """The rows of just these archives, from `manifests_of` them."""
    wanted: dict[AnyPath, dict[int, str]] = {}
    for archive, manifest in manifests.items():
        wanted.setdefault(manifest, {}).update(by_number([as_path(archive)]))
    beside = lru_cache(archives_in)
    for manifest, own in wanted.items():
        yield from _read(str(manifest), beside(folder_of(manifest)) | own, options, {*own})


def read_listed(archives: dict[int, str], manifest: str, options: ReadOptions) -> Items:
    """The rows of these archives, wherever they lie."""
    return _read(manifest, archives, options, {*archives})


def _read(
    manifest: str, archives: dict[int, str], options: ReadOptions, wanted: set[int] | None = None
) -> Items:
    """With `wanted`, only the rows of those shards."""
    members_of = lru_cache(ARCHIVES_CACHED)(_members_by_name_and_stem)
    shard_of: dict[str, int] = {}  # for old manifests, whose rows name no shard
    damaged: dict[str, RowError] = {}  # by archive
    reported: set[str] = set()

    def listing(archive: str) -> dict[str, Member]:
        members, fault = members_of(archive)
        if fault:
            damaged[archive] = fault
        return members

    def report_once(suspects: list[str]) -> None:
        """The other rows that a damaged shard has lost are no further faults."""
        if new := [archive for archive in suspects if archive not in reported]:
            reported.add(new[0])
            raise damaged[new[0]]

    def locate(written: str, row: Json) -> tuple[str, Member | None] | None:
        names = [written, _REPEAT.sub("", written), PurePath(written).name]
        names += [written.replace("/", "_")]
        names += map(_stem, names[:])
        if is_numbered := row.get("shard_id") is not None:
            shard = fields.whole_number(row["shard_id"], "shard_id")
        else:
            if not shard_of:
                shard_of.update((m, n) for n, tar in archives.items() for m in listing(tar))
            shard = next((shard_of[name] for name in names if name in shard_of), -1)
            if shard < 0 and damaged:
                report_once([*damaged])
                return None
            if shard < 0:
                raise missing_member(written, f"every archive beside {manifest}")
        if wanted is not None and shard not in wanted:
            return None
        archive = archives.get(shard) or str(folder_of(as_path(manifest)) / f"audio_{shard}.tar")
        # A name with folders has several spellings, of which only the listing tells the right one.
        if is_numbered and "/" not in written and (member := unlisted_member(archive, names[1])):
            return archive, member
        members = listing(archive)
        for name in names:
            if name in members:
                return archive, members[name]
        if archive in damaged:
            report_once([archive])
            return None
        raise missing_member(written, archive)

    return read_rows(manifest, read_json_rows(manifest), locate, options)


def truncated(archive: str, members: list[Member]) -> RowError:
    place = f"after {members[-1][0]}" if members else "in its first member"
    return RowError(f"{archive} is truncated or damaged {place}. Copy it again.")


def _members_by_name_and_stem(archive: str) -> tuple[dict[str, Member], RowError | None]:
    """NeMo's --force_codec stores a.flac, and may leave a.wav in the manifest."""
    try:
        listed, is_whole = whole_members(archive)
    except RowError as error:
        return {}, error
    members = {member[0]: member for member in listed}
    audio = [name for name in members if has_audio_suffix(name)]
    uses = Counter(map(_stem, audio))
    by_stem = {_stem(name): members[name] for name in audio if uses[_stem(name)] == 1}
    return by_stem | members, None if is_whole else truncated(archive, listed)


def _stem(name: str) -> str:
    """As NeMo's converter writes it, with no other dot."""
    return (name.rpartition(".")[0] or name).replace(".", "_")


def _whole_manifest(folder: AnyPath) -> AnyPath | None:
    """The latest. Concatenating sets writes a new version, with all rows, beside the older."""
    files = manifests_like(folder, f"{MANIFEST}*")
    versions = {f: int(found[1] or 0) for f in files if (found := _VERSION.match(f.name))}
    if versions:
        return max(versions, key=versions.__getitem__)
    first = folder / f"{MANIFEST}.json"  # a web server may list nothing
    return first if first.exists() else None
