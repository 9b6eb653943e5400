"""Choose the reader for a path by what it holds."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Protocol

from asrkit.data.audio import is_audio
from asrkit.data.readers.audio_files import has_audio_suffix, read_audio_file, read_audio_folder
from asrkit.data.readers.cuts import read_cuts
from asrkit.data.readers.kaldi import is_kaldi_folder, read_kaldi
from asrkit.data.readers.lines import read_json_lines, read_lines
from asrkit.data.readers.nemo import read_nemo
from asrkit.data.records import Problem, Utterance
from asrkit.errors import UserError, did_you_mean

_ROWS_TO_TRY = 20  # so that a bad first row is reported as one, not as an unknown format
_GIVE_DATA = "Give a NeMo manifest, a lhotse cut manifest or a Kaldi folder."


class Reader(Protocol):
    def __call__(self, path: str, *, strict: bool) -> Iterator[Utterance | Problem]: ...


def choose_reader(path: str, *, strict: bool) -> Reader:
    """Raise `UserError` for a path that no reader takes. Bare audio is not taken if `strict`."""
    try:
        return _choose_reader(path, strict=strict)
    except OSError as error:
        raise UserError(
            f"{path}: cannot read it ({error.strerror}). Check the path and its permissions."
        ) from error


def _choose_reader(path: str, *, strict: bool) -> Reader:
    location = Path(path)
    if not path:
        raise UserError(f"The path of the data is empty. {_GIVE_DATA}")
    if not location.exists():
        siblings = location.parent.iterdir() if location.parent.is_dir() else ()
        hint = did_you_mean(location.name, (sibling.name for sibling in islice(siblings, 1000)))
        raise UserError(f"{path}: there is no such file or folder. Check the path.{hint}")
    if location.is_dir():
        if is_kaldi_folder(location):
            return read_kaldi
        if strict:
            raise UserError(f"{path}: this folder has no wav.scp. {_GIVE_DATA}")
        return read_audio_folder
    if not location.is_file():
        raise UserError(f"{path}: this is a pipe or a device. Save it to a file and give that.")
    if not has_audio_suffix(path):
        try:
            return _manifest_reader(path)
        except UserError:
            if not is_audio(path):
                raise
    if strict:
        raise UserError(f"{path}: this is audio, which has no transcript. {_GIVE_DATA}")
    return read_audio_file


def _manifest_reader(path: str) -> Reader:
    entries = list(islice(read_json_lines(path), _ROWS_TO_TRY))
    rows = [entry[1] for entry in entries if not isinstance(entry, Problem)]
    for row in rows:
        if "audio_filepath" in row:
            return read_nemo
        if "supervisions" in row or str(row.get("type")).endswith("Cut"):
            return read_cuts
        if "sources" in row or "recording_id" in row:
            raise UserError(
                f"{path}: this lists lhotse recordings or supervisions, not cuts. "
                "Join the two with `lhotse cut simple` and give the cuts."
            )
    if rows:
        return read_nemo  # which names the key that they lack
    if not entries:
        raise UserError(f"{path}: the file is empty. {_GIVE_DATA}")
    if Path(path).name in ("wav.scp", "text", "segments", "utt2spk"):
        raise UserError(f"{path}: this is one file of a Kaldi folder. Give the folder.")
    first = next(read_lines(path))
    if isinstance(first, Problem):
        raise UserError(f"{first} {_GIVE_DATA}")
    line, text = first
    if text.startswith("{"):
        return read_nemo  # which says what is wrong with the JSON
    if text.startswith("["):
        raise UserError(
            f"{path}:{line}: this is a JSON array. Write one object a line, as `jq -c '.[]'` does."
        )
    raise UserError(f"{path}:{line}: this is no format that asrkit reads. {_GIVE_DATA}")
