"""NeMo's tarred sets: `audio_N.tar` files, and one manifest for all or one for each."""

import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.audio_files import has_audio_suffix
from asrkit.data.readers.folders import manifests_like, warn_of_unused
from asrkit.data.readers.json_rows import Json, read_json_rows
from asrkit.data.readers.nemo import read_rows
from asrkit.data.records import Items, Member, Problem
from asrkit.data.storage.tar import ARCHIVES_CACHED, list_members, missing_member
from asrkit.errors import UserError

MANIFEST = "tarred_audio_manifest"
SHARDED_MANIFESTS = "sharded_manifests"
_SHARD_NUMBER = re.compile(r"(\d+)\.tar$")
_VERSION = re.compile(rf"{MANIFEST}(?:_version_(\d+))?\.json")
_REPEAT = re.compile(r"-sub\d+(?=(\.\w+)?$)")  # marks a further row of the same member


def is_tarred_folder(folder: Path) -> bool:
    return _whole_manifest(folder) is not None or (folder / SHARDED_MANIFESTS).is_dir()


def is_tarred_manifest(path: str, row: Json) -> bool:
    named_so = Path(path).name.startswith(MANIFEST)
    return (named_so or "shard_id" in row) and bool(archives_in(folder_of(Path(path))))


def folder_of(file: Path) -> Path:
    folder = file.absolute().parent
    return folder.parent if folder.name == SHARDED_MANIFESTS else folder


def archives_in(folder: Path) -> dict[int, str]:
    """By shard number. Where there are other numbered archives too, `audio_N.tar` wins."""
    files = sorted(folder.glob("[!.]*.tar"), key=lambda file: file.name.startswith("audio_"))
    return {int(n[1]): str(f.absolute()) for f in files if (n := _SHARD_NUMBER.search(f.name))}


def read_tarred_folder(path: str, options: ReadOptions) -> Items:
    if not (archives := archives_in(Path(path))):
        raise UserError(f"{path}: this tarred set has no audio_N.tar files. Copy them here.")
    return warn_of_unused(_read_folder(Path(path), archives, options), archives.values())


def _read_folder(folder: Path, archives: dict[int, str], options: ReadOptions) -> Items:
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
    return _read(path, archives_in(folder_of(Path(path))), options)


def read_nemo_tars(paths: list[str], options: ReadOptions) -> Items:
    """The rows of just these archives, from the manifests that lie beside them."""
    wanted: dict[Path, set[int]] = {}  # shard numbers by manifest
    for path in map(Path, paths):
        if not path.is_file():
            raise UserError(f"{path}: there is no such file. Check the path.")
        number = _SHARD_NUMBER.search(path.name)
        own = path.parent / SHARDED_MANIFESTS / f"manifest_{number and int(number[1])}.json"
        manifest = own if own.exists() else _whole_manifest(path.parent)
        if manifest is None or number is None:
            raise UserError(
                f"{path}: a tar archive has no transcripts, and there is no {MANIFEST}.json "
                "beside it. Give the set's manifest, or a Shar set's folder."
            )
        wanted.setdefault(manifest, set()).add(int(number[1]))
    for manifest, numbers in wanted.items():
        yield from _read(str(manifest), archives_in(folder_of(manifest)), options, numbers)


def _read(
    manifest: str, archives: dict[int, str], options: ReadOptions, wanted: set[int] | None = None
) -> Items:
    members_of = lru_cache(ARCHIVES_CACHED)(_members_by_name_and_stem)
    shard_of: dict[str, int] = {}  # for old manifests, whose rows name no shard

    def locate(written: str, row: Json) -> tuple[str, Member | None] | None:
        names = [written, _REPEAT.sub("", written), Path(written).name, written.replace("/", "_")]
        names += map(_stem, names[:])
        if row.get("shard_id") is not None:
            shard = fields.whole_number(row["shard_id"], "shard_id")
        else:
            if not shard_of:
                shard_of.update((m, n) for n, tar in archives.items() for m in members_of(tar))
            shard = next((shard_of[name] for name in names if name in shard_of), -1)
            if shard < 0:
                raise missing_member(written, f"every archive beside {manifest}")
        if wanted is not None and shard not in wanted:
            return None
        archive = archives.get(shard) or str(folder_of(Path(manifest)) / f"audio_{shard}.tar")
        members = members_of(archive)
        for name in names:
            if name in members:
                return archive, members[name]
        raise missing_member(written, archive)

    return read_rows(manifest, read_json_rows(manifest), locate, options)


def _members_by_name_and_stem(archive: str) -> dict[str, Member]:
    """NeMo's --force_codec stores a.flac, and may leave a.wav in the manifest."""
    members = list_members(archive)
    audio = [name for name in members if has_audio_suffix(name)]
    uses = Counter(map(_stem, audio))
    return {_stem(name): members[name] for name in audio if uses[_stem(name)] == 1} | members


def _stem(name: str) -> str:
    """As NeMo's converter writes it, with no other dot."""
    return (name.rpartition(".")[0] or name).replace(".", "_")


def _whole_manifest(folder: Path) -> Path | None:
    """The latest. Concatenating sets writes a new version, with all rows, beside the older."""
    files = manifests_like(folder, f"{MANIFEST}*")
    versions = {f: int(found[1] or 0) for f in files if (found := _VERSION.match(f.name))}
    return max(versions, key=versions.__getitem__, default=None)
