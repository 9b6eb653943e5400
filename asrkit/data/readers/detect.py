"""Choose the readers of DATA: by its name where that tells, since a URL is then not fetched."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import longest_common_prefix

from asrkit.data.audio.loading import is_audio
from asrkit.data.options import ReadOptions
from asrkit.data.readers import file_kinds, rows, tarred
from asrkit.data.readers.audio_files import has_audio_suffix, read_audio_file, read_audio_folder
from asrkit.data.readers.folders import in_order
from asrkit.data.readers.json_rows import Json, read_json_rows
from asrkit.data.readers.kaldi import is_kaldi_folder, read_kaldi
from asrkit.data.readers.lhotse import sets as lhotse_sets
from asrkit.data.readers.lhotse.cuts import read_cuts
from asrkit.data.readers.lines import read_lines, read_problem, row_values, said_once, text_lines
from asrkit.data.readers.nemo import lower_keys, read_nemo, warn_of_unread_times
from asrkit.data.readers.peers import audiofolder, input_cfg, speechbrain
from asrkit.data.readers.peers.json_table import read_json_table
from asrkit.data.readers.shards import layout, webdataset
from asrkit.data.readers.shards.parquet import read_parquet
from asrkit.data.readers.table import find_header, read_table
from asrkit.data.records import Items, Problem, RowError, Utterance
from asrkit.data.storage.paths import AnyPath, RemotePath, as_path
from asrkit.data.storage.tar import is_tar
from asrkit.errors import UserError, did_you_mean
from asrkit.urls import is_url, redacted

_ROWS_TO_TRY = 20  # so that a bad first row is reported as one, not as an unknown format
_GIVE_DATA = (
    "Give a NeMo or lhotse manifest, a table, Parquet files, tar shards, or a Shar or Kaldi folder."
)
_NO_FORMAT = "this is no format that asrkit reads"
Reader = Callable[[str, ReadOptions], Items]


class Part(NamedTuple):
    """A file or folder of DATA that can be read on its own."""

    reader: Reader
    path: str
    options: ReadOptions
    tags: dict[str, Any] | None = None  # fields that each row gets
    id_prefix: str = ""

    def read(self) -> Items:
        items = self.tagged(self.reader(self.path, self.options))
        if self.options.strict:  # otherwise each row has its line in the output
            items = said_once(items)
        if not self.id_prefix:
            return items
        return (x._replace(id=f"{self.id_prefix}{x.id}") if _is_numbered(x) else x for x in items)

    def tagged(self, items: Items) -> Items:
        if not (tags := self.tags):
            return items
        return (
            x._replace(fields=(x.fields or {}) | tags) if isinstance(x, Utterance) else x
            for x in items
        )


def find_parts(paths: list[str], options: ReadOptions) -> Iterator[Part]:
    """Raise `UserError` for a path that no reader takes. Bare audio is not taken if `strict`."""
    path = paths[0]
    try:
        _locate(input_cfg.split_number(path)[0])  # first, so that a denial is reported of DATA
        manifests = tarred.manifests_of(paths)
        prefixes = _id_prefixes([x for x in paths if x not in manifests], options)
        for path in paths:
            location = _locate(input_cfg.split_number(path)[0])
            if path not in manifests:
                for part in _parts(path, location, options):
                    yield part._replace(id_prefix=prefixes.get(path, part.id_prefix))
        if manifests:  # together, since they may share one manifest
            yield Part(partial(tarred.read_nemo_tars, manifests), path, options)
    except OSError as error:
        raise UserError(str(read_problem(path, 0, error))) from error


def _id_prefixes(paths: list[str], options: ReadOptions) -> dict[str, str]:
    """Each shard's name, if the first two show that each numbers its rows anew."""

    def numbers_in(shard: str) -> set[str]:
        items = _read(shard, options)
        return {x.id for x in takewhile(_is_numbered, (x for x in items if type(x) is Utterance))}

    shards = [path for path in paths if layout.is_shard(as_path(path))]
    if len(shards) < 2 or not (first := numbers_in(shards[0])):
        return {}
    if first.isdisjoint(numbers_in(shards[1])):
        return {}
    folder = "".join(longest_common_prefix(map(redacted, shards))).rpartition("/")[0]
    return {shard: redacted(shard).removeprefix(f"{folder}/") + "/" for shard in shards}


def _is_numbered(item: Utterance | Problem) -> bool:
    return isinstance(item, Utterance) and item.has_own_id and item.id.isdecimal()


def _read(path: str, options: ReadOptions) -> Items:
    return (item for part in find_parts([path], options) for item in part.read())


def is_input_cfg(path: str) -> bool:
    file, _ = input_cfg.split_number(path)
    return input_cfg.has_yaml_suffix(file) and not lhotse_sets.is_lhotse_yaml(file)


def is_shard_list(path: str) -> bool:
    first = next(read_lines(path), None)
    return first is not None and not isinstance(first, Problem) and webdataset.is_listed(first[1])


def _locate(path: str) -> AnyPath:
    if not path:
        raise UserError(f"The path of the data is empty. {_GIVE_DATA}")
    if path.startswith(webdataset.PIPE) and not os.path.lexists(path):
        raise UserError(f"{path}: {webdataset.NO_PIPES}")
    location = as_path(path)
    with suppress(FileNotFoundError):
        if location.entry() if isinstance(location, RemotePath) else location.exists():
            return location
    if "*" in path.partition("?")[0]:
        raise UserError(f"{path}: no file matches this pattern. Check the path.")
    hint = ""
    if isinstance(location, Path) and location.parent.is_dir():
        siblings = islice(location.parent.iterdir(), 1000)
        hint = did_you_mean(location.name, (sibling.name for sibling in siblings))
    raise UserError(f"{path}: there is no such file or folder. Check the path.{hint}")


def _parts(path: str, location: AnyPath, options: ReadOptions) -> Iterator[Part]:
    if location.is_dir():
        yield from _folder_parts(path, options)
    elif not location.is_file():
        raise UserError(f"{path}: this is a pipe or a device. Save it to a file and give that.")
    elif is_input_cfg(path):
        for entry in input_cfg.read_entries(path, options):
            yield from (part._replace(tags=entry.tags) for part in _entry_parts(entry))
    elif (reader := _file_reader(path, options)) is not None:
        yield Part(reader, path, options)
    else:
        shards = webdataset.listed_shards(path, options)
        if others := [shard for shard in shards if not is_tar(shard)]:
            raise UserError(f"{path}: {others[0]} is not a tar shard. List only shards.")
        yield from find_parts(shards, options)


def _entry_parts(entry: input_cfg.Entry) -> Iterator[Part]:
    for written, tars in entry.sources:
        paths = entry.paths(written)
        if any(map(is_input_cfg, paths)):
            raise entry.fault(f"{written} is not a manifest. Give it as a group's input_cfg.")
        if tars is None:
            yield from find_parts(paths, entry.options)
            continue
        if not (archives := tarred.by_number(map(as_path, entry.paths(tars)))):
            raise entry.fault(f"{tars} names no numbered tar, such as audio_0.tar. Correct it.")
        if len(paths) not in (1, len(archives)):
            cause = f"there are {len(paths):,} manifests for {len(archives):,} tars"
            raise entry.fault(f"{cause}. Give one manifest for all, or one for each.")
        read = partial(tarred.read_listed, archives)
        yield from (Part(read, str(_locate(path)), entry.options) for path in paths)


def _folder_parts(path: str, options: ReadOptions) -> Iterator[Part]:
    folder = as_path(path)
    if reader := folder_reader(folder):
        yield Part(reader, path, options)
    elif not options.strict and _holds_audio(folder):
        yield Part(_read_described_audio, path, options)
    elif buckets := tarred.buckets_in(folder):
        yield from find_parts([*map(str, buckets)], options)
    elif files := audiofolder.dataset_files(folder):
        is_own = audiofolder.is_metadata(files[0]) and files[0] == folder / files[0].name
        if not is_own and (manifests := [x for x in _lists_in(folder) if _is_manifest(x, options)]):
            raise layout.several_splits(folder, [*map(str, manifests), *layout.splits_of(files)])
        paths = layout.one_split(folder, files)
        if audiofolder.is_metadata(files[0]):
            options = _metadata_options(paths[0], options)
        yield from find_parts(paths, options)
    elif arrows := layout.files_under(folder, lambda file: file.suffix == ".arrow"):
        raise UserError(f"{arrows[0]}: this is {file_kinds.ARROW}")
    elif not options.strict:
        yield Part(read_audio_folder, path, options)
    else:
        names = ", ".join(file.name for file in _lists_in(folder))
        remedy = f"Give one of its files: {names}." if names else _GIVE_DATA
        raise UserError(f"{path}: this folder has no wav.scp, cuts, shards or metadata. {remedy}")


def _metadata_options(path: str, options: ReadOptions) -> ReadOptions:
    return audiofolder.options_for(path, options, partial(_read, path))


def _lists_in(folder: AnyPath) -> list[AnyPath]:
    kinds = ("json*", "[ct]sv", "list", "y*ml")
    return [file for kind in kinds for file in in_order(folder.glob(f"[!.]*.{kind}"))][:8]


def _is_manifest(file: AnyPath, options: ReadOptions) -> bool:
    """As opposed to what describes shards, such as `dataset_infos.json` or their list."""
    with suppress(UserError):
        reader = _file_reader(str(file), options)
        return reader in (read_nemo, read_table, read_json_table, speechbrain.read_speechbrain)
    return False


def folder_reader(folder: AnyPath) -> Reader | None:
    if is_kaldi_folder(folder):
        return read_kaldi
    if tarred.is_tarred_folder(folder):
        return tarred.read_tarred_folder
    return lhotse_sets.read_folder if lhotse_sets.manifests_in(folder) else None


def _holds_audio(folder: AnyPath) -> bool:
    """At a URL, only its own files are looked at."""
    if isinstance(folder, RemotePath):
        return any(has_audio_suffix(file.name) for file in folder.iterdir())
    levels = islice(os.walk(folder, followlinks=True), layout.MAX_FOLDERS)  # links may loop
    return any(has_audio_suffix(name) for _, _, names in levels for name in names)


def _read_described_audio(path: str, options: ReadOptions) -> Items:
    described: list[Utterance | Problem] = []
    with suppress(UserError, OSError):  # such as LJSpeech's metadata.csv, which has no header
        for metadata in filter(audiofolder.is_metadata, audiofolder.dataset_files(as_path(path))):
            described += _read(str(metadata), _metadata_options(str(metadata), options))
    return audiofolder.with_metadata(read_audio_folder(path, options), iter(described))


def _file_reader(path: str, options: ReadOptions) -> Reader | None:
    """None for a list of shards."""
    name = as_path(path).name
    if layout.is_shard(as_path(path)):
        if not is_url(path):
            _refuse_foreign(path, file_kinds.head_of(path))  # such as a clone's LFS pointer
        return webdataset.read_shard if is_tar(path) else read_parquet
    if lhotse_sets.is_lhotse_yaml(path):
        return lhotse_sets.read_yaml
    if not has_audio_suffix(name):
        try:
            return _reader_by_content(path, options)
        except UserError:
            if not is_audio(path):
                raise
    if options.strict:
        raise UserError(f"{path}: this is audio, which has no transcript. {_GIVE_DATA}")
    return read_audio_file


def _reader_by_content(path: str, options: ReadOptions) -> Reader | None:
    head = file_kinds.head_of(path)
    if file_kinds.is_parquet(head):
        return read_parquet
    if file_kinds.is_tar(head):
        return webdataset.read_shard
    _refuse_foreign(path, head)
    entries = list(islice(read_json_rows(path), _ROWS_TO_TRY))
    if objects := [*row_values(entries)]:
        try:
            return _json_reader(path, objects, options)
        except RowError as error:  # every row has this fault, so it is said once
            line = next(entry[0] for entry in entries if not isinstance(entry, Problem))
            return partial(_read_fault, Problem(path, line, None, str(error)))
    if not entries:
        raise UserError(f"{path}: the file is empty. {_GIVE_DATA}")
    if find_header(path, options):
        return read_table
    if file_kinds.is_binary(head):
        raise UserError(f"{path}: {_NO_FORMAT}, but binary data of an unknown kind. {_GIVE_DATA}")
    if as_path(path).name in ("wav.scp", "text", "segments", "utt2spk"):
        raise UserError(f"{path}: this is one file of a Kaldi folder. Give the folder.")
    if is_shard_list(path):
        return None
    line, text = next(text_lines(path))
    if text.startswith(("{", "[")):
        return read_nemo  # which says what is wrong with the JSON
    raise UserError(
        f"{path}:{line}: {_NO_FORMAT}. {_GIVE_DATA} A table needs a header row, with columns such "
        f"as {options.audio_field or 'path'} and {options.text_field or 'text'}."
    )


def _refuse_foreign(path: str, head: bytes) -> None:
    if not file_kinds.is_tar(head) and (kind := file_kinds.foreign_kind(head)):
        raise UserError(f"{path}: this is {kind}")


def _json_reader(path: str, objects: list[Json], options: ReadOptions) -> Reader:
    keys = [*dict.fromkeys(key for row in objects for key in row)]
    for row in map(lower_keys, objects):
        if "audio_filepath" in row and not options.whole_files:
            _require_named_keys(keys, options)
            if tarred.is_tarred_manifest(path, row):
                return tarred.read_tarred_manifest
            warn_of_unread_times(path, objects, options)
            return read_nemo
        if "supervisions" in row or str(row.get("type")).endswith("Cut"):
            return read_cuts
    if len(objects) == 1 and speechbrain.is_speechbrain(objects[0], options):
        return speechbrain.read_speechbrain
    if not (options.audio_field in keys or rows.columns_for(keys, "audio")):
        for row in map(lower_keys, objects):
            if "sources" in row:
                return lhotse_sets.read_recordings
            if "recording_id" in row:
                return lhotse_sets.read_supervisions
    _require_named_keys(keys, options)
    if not (options.audio_field or rows.columns_for(keys, "audio")):
        raise rows.no_column("audio", "audio", keys)
    if options.strict and not (options.text_field or rows.columns_for(keys, "text")):
        raise rows.no_column("text", "transcripts", keys)
    return read_json_table


def _require_named_keys(keys: list[str], options: ReadOptions) -> None:
    for role, name in (("audio", options.audio_field), ("text", options.text_field)):
        if name:
            rows.named_column(keys, role, name)


def _read_fault(problem: Problem, path: str, options: ReadOptions) -> Items:
    yield problem
