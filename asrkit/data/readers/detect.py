"""Choose the reader for a path by what it holds."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from asrkit.data.audio.loading import is_audio
from asrkit.data.options import ReadOptions
from asrkit.data.readers import lhotse_sets, tarred
from asrkit.data.readers.audio_files import has_audio_suffix, read_audio_file, read_audio_folder
from asrkit.data.readers.cuts import read_cuts
from asrkit.data.readers.json_rows import read_json_rows
from asrkit.data.readers.kaldi import is_kaldi_folder, read_kaldi
from asrkit.data.readers.lines import read_problem, row_values, text_lines
from asrkit.data.readers.nemo import lower_keys, read_nemo
from asrkit.data.readers.table import find_header, read_table
from asrkit.data.records import Items
from asrkit.errors import UserError, did_you_mean

_ROWS_TO_TRY = 20  # so that a bad first row is reported as one, not as an unknown format
_GIVE_DATA = "Give a NeMo or lhotse manifest, a Shar or Kaldi folder, or a CSV or TSV table."
Reader = Callable[[str, ReadOptions], Items]


def choose_reader(path: str, options: ReadOptions) -> Reader:
    """Raise `UserError` for a path that no reader takes. Bare audio is not taken if `strict`."""
    try:
        return _choose_reader(path, options)
    except OSError as error:
        raise UserError(str(read_problem(path, 0, error))) from error


def files_behind(path: str) -> list[Path]:
    """Every file on which the rows at `path` may depend, but for plain audio files."""
    location = Path(path)
    with suppress(OSError, ValueError):
        if not path or not (location.is_dir() or location.is_file()):
            return []
        if location.is_file() and location.suffix != ".tar":
            archives = tarred.folder_of(location).glob("*.tar")
            return [location, lhotse_sets.partner_of(location), *archives]
        folder = location if location.is_dir() else location.parent
        files = [*folder.iterdir(), *folder.glob(f"{tarred.SHARDED_MANIFESTS}/*")]
        return [file for file in files if not has_audio_suffix(file.name) and file.is_file()]
    return []


def _choose_reader(path: str, options: ReadOptions) -> Reader:
    location = Path(path)
    if not path:
        raise UserError(f"The path of the data is empty. {_GIVE_DATA}")
    if not location.exists():
        siblings = location.parent.iterdir() if location.parent.is_dir() else ()
        hint = did_you_mean(location.name, (sibling.name for sibling in islice(siblings, 1000)))
        raise UserError(f"{path}: there is no such file or folder. Check the path.{hint}")
    if location.is_dir():
        return _folder_reader(path, options)
    if not location.is_file():
        raise UserError(f"{path}: this is a pipe or a device. Save it to a file and give that.")
    if not has_audio_suffix(path):
        try:
            return _manifest_reader(path)
        except UserError:
            if not is_audio(path):
                raise
    if options.strict:
        raise UserError(f"{path}: this is audio, which has no transcript. {_GIVE_DATA}")
    return read_audio_file


def _folder_reader(path: str, options: ReadOptions) -> Reader:
    folder = Path(path)
    if is_kaldi_folder(folder):
        return read_kaldi
    if tarred.is_tarred_folder(folder):
        return tarred.read_tarred_folder
    if lhotse_sets.manifests_in(folder):
        return lhotse_sets.read_folder
    if not options.strict:
        return read_audio_folder
    lists = [file.name for kind in ("json*", "[ct]sv") for file in sorted(folder.glob(f"*.{kind}"))]
    remedy = f"Give one of its files: {', '.join(lists[:8])}." if lists else _GIVE_DATA
    raise UserError(f"{path}: this folder has no wav.scp, cuts or tarred set. {remedy}")


def _manifest_reader(path: str) -> Reader:
    entries = list(islice(read_json_rows(path), _ROWS_TO_TRY))
    rows = [lower_keys(row) for row in row_values(entries)]
    for row in rows:
        if "audio_filepath" in row:
            is_tarred = tarred.is_tarred_manifest(path, row)
            return tarred.read_tarred_manifest if is_tarred else read_nemo
        if "supervisions" in row or str(row.get("type")).endswith("Cut"):
            return read_cuts
        if "sources" in row:
            return lhotse_sets.read_recordings
        if "recording_id" in row:
            return lhotse_sets.read_supervisions
    if rows:
        return read_nemo  # which names the key that they lack
    if not entries:
        raise UserError(f"{path}: the file is empty. {_GIVE_DATA}")
    if find_header(path):
        return read_table
    if Path(path).name in ("wav.scp", "text", "segments", "utt2spk"):
        raise UserError(f"{path}: this is one file of a Kaldi folder. Give the folder.")
    line, text = next(text_lines(path))
    if text.startswith(("{", "[")):
        return read_nemo  # which says what is wrong with the JSON
    raise UserError(
        f"{path}:{line}: this is no format that asrkit reads. {_GIVE_DATA} A table needs a header "
        "row, with columns such as path and text."
    )
