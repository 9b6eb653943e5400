"""lhotse's data other than one cut manifest: recordings with supervisions, and Shar folders."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.folders import MANIFEST_SUFFIXES, manifests_like, warn_of_unused
from asrkit.data.readers.json_rows import Json, Row
from asrkit.data.readers.lhotse.cuts import read_cut_rows, read_cuts
from asrkit.data.readers.lhotse.locator import read_rows
from asrkit.data.readers.lhotse.rows import id_of
from asrkit.data.readers.lhotse.shar import with_fields
from asrkit.data.readers.lhotse.yaml_rows import YAML_SUFFIXES, is_yaml
from asrkit.data.readers.lines import parse_rows, row_values
from asrkit.data.records import Items, Problem, RowError
from asrkit.data.storage.paths import AnyPath, as_path
from asrkit.errors import UserError

_PARTNERS = {"recordings": "supervisions", "supervisions": "recordings"}
_ROWS_TO_TRY = 20  # so that a bad first row is reported as one, not as an unknown format


def partner_of(file: AnyPath) -> AnyPath:
    """The other half of a pair, by lhotse's names for them, or else `file` itself."""
    name = re.sub("|".join(_PARTNERS), lambda kind: _PARTNERS[kind[0]], file.name)
    stem = re.split(r"\.(?:json|ya?ml)", name)[0]
    names = [name, *(stem + suffix for suffix in MANIFEST_SUFFIXES + YAML_SUFFIXES)]
    others = (file.with_name(name) for name in names)
    return next((other for other in others if other.exists()), file)


def manifests_in(folder: AnyPath) -> list[AnyPath]:
    """A Shar set's cuts, or else what could be the one corpus of the folder."""
    patterns = ("cuts.[0-9]*.jsonl*", "*cuts*.json*", "*supervisions*.json*")
    return next(filter(None, (manifests_like(folder, pattern) for pattern in patterns)), [])


def is_lhotse_yaml(path: str) -> bool:
    return is_yaml(path) and _yaml_reader(path) is not None


def read_yaml(path: str, options: ReadOptions) -> Items:
    return (_yaml_reader(path) or read_cuts)(path, options)


def _yaml_reader(path: str) -> Callable[[str, ReadOptions], Items] | None:
    for row in row_values(islice(read_rows(path), _ROWS_TO_TRY)):
        if "supervisions" in row or str(row.get("type")).endswith("Cut"):
            return read_cuts
        if "sources" in row:
            return read_recordings
        if "recording_id" in row:
            return read_supervisions
    return None


def read_folder(path: str, options: ReadOptions) -> Items:
    files = manifests_in(as_path(path))
    if len(files) > 1 and not files[0].match("cuts.[0-9]*"):
        names = ", ".join(file.name for file in files[:8])
        raise UserError(f"{path}: this folder holds several corpora. Give one of them: {names}.")
    field = "features" if options.features else "recording"
    archives: list[AnyPath] = []
    if not options.text_only:
        archives += sorted(as_path(path).glob(f"{field}.*.tar"), key=str)
    items = _read_files(as_path(path), files, archives, options)
    return warn_of_unused(items, (str(archive.absolute()) for archive in archives))


def _read_files(
    folder: AnyPath, files: list[AnyPath], archives: list[AnyPath], options: ReadOptions
) -> Items:
    of_fields = defaultdict(list)  # by the shard's number
    for file in manifests_like(folder, "*.[0-9]*.jsonl*"):
        if not file.match("cuts.*"):
            of_fields[file.name.split(".")[1]].append(str(file))
    for file in files:
        if "cuts" not in file.name:
            yield from read_supervisions(str(file), options)
            continue
        cuts = with_fields(read_rows(str(file)), of_fields[file.name.split(".")[1]])
        yield from read_cut_rows(str(file), cuts, "", options)
    listed = {file.name.split(".")[1] for file in files}
    for archive in archives:
        if archive.name.split(".")[1] not in listed:
            yield Problem(str(archive), 0, None, "this shard has lost its cuts. Copy them here.")


def read_recordings(path: str, options: ReadOptions) -> Items:
    if options.strict or partner_of(as_path(path)) != as_path(path):
        return read_supervisions(_existing_partner(path, "supervisions"), options)
    rows = (e if isinstance(e, Problem) else (e[0], _cut_of(e[1])) for e in read_rows(path))
    return read_cut_rows(path, rows, "", options)


def read_supervisions(path: str, options: ReadOptions) -> Items:
    recordings_file = _existing_partner(path, "recordings")
    recordings: dict[str, str] = {}  # as text, which takes a fifth of the memory
    for entry in read_rows(recordings_file):
        if isinstance(entry, Problem):
            yield entry
        elif (name := str(entry[1].get("id"))) in recordings:
            reason = f"recording {name} is on an earlier line too. Give each id one line."
            yield Problem(recordings_file, entry[0], name, reason)
        else:
            recordings[name] = json.dumps(entry[1])

    def as_cut(line: int, supervision: Json) -> Iterator[Row]:
        if (name := str(fields.required(supervision, "recording_id"))) not in recordings:
            raise RowError(f"{name} is not in {recordings_file}. Add it or remove this line.")
        cut = _cut_of(json.loads(recordings[name]))
        yield line, cut | {"supervisions": [supervision], "channel": supervision.get("channel", 0)}

    rows = parse_rows(path, read_rows(path), as_cut, id_of)
    yield from read_cut_rows(path, rows, recordings_file, options)


def _cut_of(recording: Json) -> Json:
    whole = {key: recording.get(key) for key in ("id", "duration")}
    return {**whole, "channel": recording.get("channel_ids") or 0, "recording": recording}


def _existing_partner(path: str, kind: str) -> str:
    if (partner := partner_of(as_path(path))) == as_path(path):
        raise UserError(
            f"{path}: these lhotse {_PARTNERS[kind]} need their {kind}. Put the two side by side, "
            f'with names that differ only in "{_PARTNERS[kind]}" and "{kind}".'
        )
    return str(partner)
