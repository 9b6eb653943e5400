"""Load the features that lhotse or Kaldi stored. lhotse decodes them, from files that we open."""

import base64
import functools
import importlib.util
import json
import posixpath
import re
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from asrkit.data.audio.sources import open_source
from asrkit.data.records import RowError, Utterance
from asrkit.errors import UserError, first_line

# lhotse's storage types, with the modules that decode each. Its `memory_raw` is a pickle.
STORAGE_TYPES = {
    "numpy_files": (),
    "memory_npy": (),
    "shar": (),
    "lilcom_files": ("lilcom",),
    "lilcom_url": ("lilcom",),
    "lilcom_chunky": ("lilcom",),
    "memory_lilcom": ("lilcom",),
    "numpy_hdf5": ("h5py",),
    "lilcom_hdf5": ("h5py", "lilcom"),
    "chunked_lilcom_hdf5": ("h5py", "lilcom"),
    "kaldiio": ("kaldi_native_io",),
}
FILE_A_MATRIX = ("numpy_files", "lilcom_files", "lilcom_url")
SECONDS_MISSING = 0.25  # at most, from the end of a row; as for audio
_KALDI_ENTRY = re.compile(
    r"(.*?)(?::(\d+))?(?:\[(?:(\d+):(\d+)|:)(?:,(?:(\d+):(\d+)|:))?\])?", re.S
)
_NPY_START = b"\x93NUMPY"
_KALDI_FLOATS = b"\0BFM "  # starts a binary matrix of float32
_KALDI_HEADER = struct.Struct("<5xxixi")  # that, then the numbers of rows and of columns


class FeatureFormat(NamedTuple):
    width: int
    frame_shift: float  # seconds
    kind: str  # lhotse's `type`, such as kaldi-fbank


class KaldiEntry(NamedTuple):
    """`FILE:OFFSET[ROWS,COLUMNS]`, as a line of `feats.scp` has it."""

    file: str
    offset: int
    rows: slice
    columns: slice


def kaldi_entry(written: str) -> KaldiEntry:
    match = _KALDI_ENTRY.fullmatch(written)
    assert match  # every part is optional
    file, offset, *ends = match.groups()
    ranges = (slice(int(a), int(b) + 1) if a else slice(None) for a, b in (ends[:2], ends[2:]))
    return KaldiEntry(file, int(offset or 0), *ranges)


def storage_of(features: dict[str, Any]) -> tuple[str, bool]:
    """The file or URL that holds the matrix, if any does, or its command; and whether a command."""
    kind, storage, key = (features[f"storage_{part}"] for part in ("type", "path", "key"))
    if kind in FILE_A_MATRIX:
        return posixpath.join(storage, key.lstrip("/")) if storage else key, False
    if kind != "kaldiio":
        return "" if kind == "shar" or kind.startswith("memory") else storage, False
    file = kaldi_entry(storage).file
    return (file[:-1].rstrip(), True) if file.endswith("|") else (file, False)


def feature_format(utterance: Utterance) -> FeatureFormat:
    """It reads no matrix. A Kaldi folder does not list widths, so there it reads one's header."""
    features = _features_of(utterance)
    width = features.get("num_features") or kaldi_shape(utterance, features["storage_path"])[1]
    return FeatureFormat(width, features["frame_shift"], features["type"])


def load_features(utterance: Utterance) -> np.ndarray:
    """The utterance's own frames, as float32 (frames, width). Faults raise `RowError`."""
    features = _features_of(utterance)
    start = 0 if utterance.cut else features["start"]
    first = _frames(max(utterance.offset - start, 0), features)
    wanted = _frames(utterance.duration, features)
    with _faults(utterance):
        matrix = _read(utterance, features, first, first + wanted)
        with np.errstate(over="ignore"):  # what becomes infinite is refused below
            matrix = np.array(matrix, np.float32, order="C")
    name, shift = f"the matrix in {utterance.source}", features["frame_shift"]
    if len(matrix) < max(wanted - SECONDS_MISSING / shift, min(wanted, 1)):
        raise RowError(
            f"the row has {wanted} frames from frame {first} on, but {name} holds {len(matrix)} of "
            "them. Correct its times, or extract the features again."
        )
    if matrix.ndim != 2 or features.get("num_features") not in (None, matrix.shape[1]):
        raise RowError(
            f"{name} has shape {matrix.shape}, and not (frames, {features.get('num_features')}). "
            "Extract the features again, from one channel."
        )
    if not np.isfinite(matrix).all():
        raise RowError(f"{name} has NaN or infinite values. Extract it again or remove the row.")
    return matrix


def kaldi_shape(utterance: Utterance, written: str) -> tuple[int, int]:
    """Frames and width, from the header of the matrix that `written` names."""
    require_decoders("kaldiio")
    import kaldi_native_io

    entry = kaldi_entry(written)
    with _faults(utterance), _as_file(utterance) as file:
        shape = kaldi_native_io.MatrixShape.read(f"{_name(file)}:{entry.offset}")
    return len(range(shape.num_rows)[entry.rows]), len(range(shape.num_cols)[entry.columns])


@functools.cache
def require_decoders(storage_type: str) -> None:
    """Raise `UserError`, since no row would load."""
    for module in STORAGE_TYPES[storage_type]:
        if not importlib.util.find_spec(module):
            raise UserError(
                f"Reading these stored features needs {module}, which is not installed. "
                "Run pip install 'asrkit[features]'."
            )


def _features_of(utterance: Utterance) -> dict[str, Any]:
    if not utterance.features:
        raise RowError(
            "the row has audio and no stored features, which features=precomputed needs. "
            "Give lhotse cuts with features, or a Kaldi folder with feats.scp."
        )
    return json.loads(utterance.features)


def _frames(seconds: float, features: dict[str, Any]) -> int:
    from lhotse.utils import compute_num_frames  # slow to import

    return compute_num_frames(seconds, features["frame_shift"], features["sampling_rate"])


def _read(utterance: Utterance, features: dict[str, Any], first: int, stop: int) -> np.ndarray:
    from lhotse.features.io import close_cached_file_handles, get_reader

    if utterance.cut:  # mixed or padded, and `features` are those of its first track
        from asrkit.data.cut_loading import cut_features

        return cut_features(utterance.cut)[first:stop]
    kind, key = features["storage_type"], features["storage_key"]
    require_decoders(kind)
    if kind.startswith("memory"):
        return _decode(base64.b64decode(key))[first:stop]
    if kind in ("shar", "lilcom_files", "lilcom_url"):
        with open_source(utterance) as file:
            return _decode(file.read())[first:stop]
    with _as_file(utterance) as file:
        if kind == "numpy_files":  # mapped, since it may hold hours of which the row is seconds
            return np.lib.format.open_memmap(_name(file), "r")[first:stop]
        if kind == "kaldiio":
            entry = kaldi_entry(features["storage_path"])
            return _kaldi_matrix(file, entry.offset)[entry.rows, entry.columns][first:stop]
        try:
            return get_reader(kind)(file if "hdf5" in kind else _name(file)).read(key, first, stop)
        finally:
            close_cached_file_handles()  # lhotse keeps HDF5 files open, which no fork may inherit


def _kaldi_matrix(file: BinaryIO, offset: int) -> np.ndarray:
    """Mapped if it is of float32, since it may be a whole recording's. Kaldi's reader reads all."""
    from lhotse.features.io import get_reader

    file.seek(offset)
    if (header := file.read(_KALDI_HEADER.size)).startswith(_KALDI_FLOATS):
        return np.memmap(_name(file), "<f4", "r", file.tell(), _KALDI_HEADER.unpack(header))
    file.seek(0)  # some systems share the position with the file that `_name` opens
    return get_reader("kaldiio")(f"{_name(file)}:{offset}").read("")


def _decode(content: bytes) -> np.ndarray:
    from lhotse.features.io import get_reader

    kind = "memory_npy" if content.startswith(_NPY_START) else "memory_lilcom"
    require_decoders(kind)
    return get_reader(kind)().read(content)


@contextmanager
def _as_file(utterance: Utterance) -> Iterator[BinaryIO]:
    """Its storage as a file on disk, even if that is a command's output."""
    with open_source(utterance) as source:
        if not utterance.is_command:
            yield source
            return
        with tempfile.TemporaryFile() as copy:
            copy.write(source.read())
            copy.flush()
            yield copy


def _name(file: BinaryIO) -> str:
    """For a library that opens files itself. Kaldi's would run a name that ends in a bar."""
    return f"/dev/fd/{file.fileno()}"


@contextmanager
def _faults(utterance: Utterance) -> Iterator[None]:
    try:
        yield
    except (RowError, UserError):
        raise
    except Exception as error:  # each decoder has errors of its own
        if isinstance(error, OSError) and error.strerror:
            cause = f"cannot open {utterance.source} ({error.strerror})"
            raise RowError(f"{cause}. Check the path and its permissions.") from error
        # Kaldi's errors begin with a line of its source code.
        reason = first_line(Exception(str(error).rpartition("[E] ")[2] or repr(error)))
        raise RowError(
            f"cannot decode the features in {utterance.source} ({' '.join(reason.split()):.200}). "
            "Copy the file again if it is truncated, or extract the features again."
        ) from error
