"""Find the matrices that lhotse's `Features` and the lines of Kaldi's `feats.scp` name."""

import functools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.json_rows import Json
from asrkit.data.readers.lines import read_lines, row_values
from asrkit.data.readers.locate import AudioLocator
from asrkit.data.records import RowError
from asrkit.data.storage.paths import AnyPath, as_path
from asrkit.data.stored_features import (
    FILE_A_MATRIX,
    STORAGE_TYPES,
    kaldi_entry,
    require_decoders,
    storage_of,
)

_FRAME_SHIFTS = (0.001, 10.0)  # seconds
_SCRIPTS_CACHED = 8


def check_features(features: Json, listed_in: str, options: ReadOptions) -> None:
    """Raise `RowError` unless `load_features` can take them, and `listed_in` may name them."""
    _check_values(features)
    check_storage(*storage_of(features), listed_in, options)


def check_storage(storage: str, is_command: bool, listed_in: str, options: ReadOptions) -> None:
    if not is_command:
        options.check_url(storage, listed_in)
    elif not options.allow_commands:
        raise RowError(
            "the features come from a command. If you trust this corpus to run commands, pass "
            "data.allow_commands=true. Or write them out with copy-feats."
        )


def _check_values(features: Json) -> None:
    kind = fields.string(fields.required(features, "storage_type"), "storage_type")
    if kind == "memory_raw":
        raise RowError(
            "the features are a pickle, which could run any code, so asrkit does not load it. "
            "Write them to files with CutSet.copy_feats."
        )
    if kind not in STORAGE_TYPES:
        raise fields.invalid("storage_type", kind, f"one of {', '.join(STORAGE_TYPES)}")
    for key in ("type", "storage_path", "storage_key"):
        fields.string(fields.required(features, key), key)
    for key in ("frame_shift", "start", "duration"):
        if type(fields.required(features, key)) not in (int, float):
            raise fields.invalid(key, features[key], "seconds, such as 0.01")
        fields.seconds(features[key], key)
    check_frame_shift(features["frame_shift"])
    counts = ["sampling_rate", "num_features"]
    for key in counts if kind != "kaldiio" or "num_features" in features else counts[:1]:
        if type(fields.required(features, key)) is not int or features[key] < 1:
            raise fields.invalid(key, features[key], "a whole number above 0")
    if features["frame_shift"] * features["sampling_rate"] < 1:
        raise fields.invalid("sampling_rate", features["sampling_rate"], "hertz, such as 16000")


def check_frame_shift(seconds: float) -> float:
    if not _FRAME_SHIFTS[0] <= seconds < _FRAME_SHIFTS[1]:
        raise fields.invalid("frame_shift", seconds, "seconds, such as 0.01")
    return seconds


class FeatureLocator:
    """Resolves the storage paths of one manifest, whose `Features` are `list_features()`."""

    def __init__(
        self,
        path: str,
        list_features: Callable[[], Iterable[Json]],
        folder: AnyPath,
        options: ReadOptions,
    ) -> None:
        self.path, self.options = path, options
        self.files = AudioLocator(lambda: _files(list_features()), folder, strict=options.strict)
        self.script = functools.lru_cache(_SCRIPTS_CACHED)(self._read_script)

    def __call__(self, written: Json) -> Json:
        """The features, with a full path."""
        features: Json = written | {"storage_path": written.get("storage_path") or ""}
        if "frame_shift" not in features:  # as lhotse reads its oldest manifests
            with suppress(KeyError, TypeError, ZeroDivisionError):
                features["frame_shift"] = round(features["duration"] / features["num_frames"], 3)
        _check_values(features)
        kind, (file, _) = features["storage_type"], storage_of(features)
        require_decoders(kind)
        if kind == "kaldiio":
            entry = self._kaldi_entry(features["storage_path"], features["storage_key"])
            features["storage_path"] = entry
        elif kind in FILE_A_MATRIX:
            features["storage_path"], features["storage_key"] = posixpath.split(
                _find(self.files, file)
            )
        elif file:
            features["storage_path"] = _find(self.files, file)
        check_storage(*storage_of(features), self.path, self.options)
        return features

    def _kaldi_entry(self, storage: str, key: str) -> str:
        """Kaldi's own reader of a `.scp` file would run the commands in it."""
        if not storage.endswith(".scp"):
            return locate_matrix(storage, self.files)
        self.options.check_url(script := _find(self.files, storage), self.path)
        entries, files = self.script(script)
        if key not in entries:
            raise RowError(f"{key} is not in {script}. Add it there or remove the cut.")
        return locate_matrix(entries[key], files)

    def _read_script(self, script: str) -> tuple[dict[str, str], AudioLocator]:
        lines = (line.split(maxsplit=1) for line in row_values(read_lines(script)))
        entries = {parts[0]: parts[-1] for parts in lines}
        return entries, AudioLocator(
            lambda: (kaldi_entry(entry).file for entry in entries.values()),
            *map(as_path, self.files.folders),
            strict=self.options.strict,
        )


def locate_matrix(written: str, files: AudioLocator) -> str:
    """An entry of `feats.scp`, with a full path."""
    if not written:
        raise RowError("the line names no matrix. Write it as UTTERANCE FILE.ark:OFFSET.")
    file = kaldi_entry(written).file
    return written if file.endswith("|") else _find(files, file) + written.removeprefix(file)


def _find(files: AudioLocator, written: str) -> str:
    try:
        return files(written)
    except RowError as error:
        raise RowError(str(error).replace("audio file", "file of features", 1)) from None


def _files(listed: Iterable[Any]) -> Iterator[str]:
    for features in listed:
        with suppress(KeyError, TypeError, AttributeError):  # the reader reports a malformed row
            yield storage_of(features)[0]
