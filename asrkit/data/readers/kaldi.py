"""Kaldi data folders: `text` with `wav.scp` or `feats.scp`, and the tables that describe them."""

import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.lhotse.features import check_frame_shift, check_storage, locate_matrix
from asrkit.data.readers.lines import read_lines, row_values
from asrkit.data.readers.locate import AudioLocator
from asrkit.data.records import UNKNOWN_DURATION, Items, Problem, RowError, Utterance
from asrkit.data.storage.paths import AnyPath, as_path
from asrkit.data.stored_features import kaldi_entry, kaldi_shape, require_decoders, storage_of

_ARCHIVE_OFFSET = re.compile(r"\.ark:\d+$")
_Segment = tuple[str, dict[str, Any]]  # a recording's id, and the fields that select a part of it
_NO_FRAME_SHIFT = (
    "its matrices are of whole recordings, and `segments` cannot cut them without their frame "
    "shift. Write it in seconds, such as 0.02, to a file frame_shift beside it."
)
_USUAL_SHIFT = 0.01  # seconds
_EDGE_FRAMES = 3  # that Kaldi's windows may lose at the ends of an utterance
_TO_END = -1  # as a segment's end
_seconds = partial(fields.seconds, decimal_comma=True)  # no tool puts thousands marks in these
_NO_FEATURES = (
    "this Kaldi folder has no feats.scp, which features=precomputed needs. Extract the features, "
    "or use a model that takes audio."
)
_NO_AUDIO = f"this Kaldi folder has stored features and no wav.scp. {fields.USE_FEATURES}"


class _Table(NamedTuple):
    """One file of `KEY VALUE` lines."""

    file: str
    lines: dict[str, int]  # every key
    values: dict[str, Any]  # only those of lines without a fault
    intact: bool  # every line gave its key, so one that is absent is really missing


def read_kaldi(path: str, options: ReadOptions) -> Items:
    folder = as_path(path)
    if options.strict and not _find(folder, "text"):
        reason = "this Kaldi folder has no file named text. Add it: UTTERANCE TRANSCRIPT a line."
        yield Problem(path, 0, None, reason)
        return
    if options.text_only:
        texts = yield from _read_table(folder, "text", fields.clean_text)
        yield from (Utterance(x, "", path, texts.lines[x], t) for x, t in texts.values.items())
    elif _find(folder, "feats.scp" if options.features else "wav.scp"):
        yield from (_read_features if options.features else _read_audio)(folder, options)
    else:
        yield Problem(path, 0, None, _NO_FEATURES if options.features else _NO_AUDIO)


def _read_audio(folder: AnyPath, options: ReadOptions) -> Items:
    locate = AudioLocator(partial(_audio_paths, folder), folder, strict=options.strict)
    recordings = yield from _read_table(folder, "wav.scp", lambda value: _source(value, locate))
    clean_text = partial(fields.clean_text, is_long=options.long_texts)
    texts = yield from _read_table(folder, "text", clean_text)
    speakers = yield from _read_table(folder, "utt2spk", lambda value: value or None)

    listing = recordings  # the file that lists the utterances
    if _find(folder, "segments"):
        listing = yield from _read_table(folder, "segments", _segment)
        spans: Iterable[tuple[str, _Segment]] = listing.values.items()
    else:
        durations = yield from _read_table(folder, "utt2dur", partial(_seconds, name="duration"))
        duration_of = durations.values.get
        spans = ((r, (r, {"duration": duration_of(r, UNKNOWN_DURATION)})) for r in listing.values)

    for name, (recording, span) in spans:
        line = listing.lines[name]
        if recording not in recordings.lines and recordings.intact:
            yield Problem(listing.file, line, name, _absent(recording, recordings))
        elif recording in recordings.values and (name in texts.values or not options.strict):
            audio, is_command = recordings.values[recording]
            labels = texts.values.get(name, ""), speakers.values.get(name)
            yield Utterance(name, audio, listing.file, line, *labels, is_command=is_command, **span)
    if options.strict:
        yield from _unmatched(listing, texts)
        yield from _unmatched(texts, listing)


def _read_features(folder: AnyPath, options: ReadOptions) -> Items:
    """`segments` applies only if the matrices are of its recordings, and not of its utterances."""
    require_decoders("kaldiio")
    files = AudioLocator(partial(_matrix_paths, folder), folder, strict=options.strict)
    matrices = yield from _read_table(folder, "feats.scp", partial(locate_matrix, files=files))
    texts = yield from _read_table(folder, "text", fields.clean_text)
    speakers = yield from _read_table(folder, "utt2spk", lambda value: value or None)
    durations = yield from _read_table(folder, "utt2dur", partial(_seconds, name="duration"))
    counts = yield from _read_table(
        folder, "utt2num_frames", partial(fields.whole_number, name="frames")
    )

    def stored(name: str) -> dict[str, Any]:
        entry = matrices.values[name]
        return {"storage_type": "kaldiio", "storage_path": entry, "storage_key": name}

    def listed(name: str) -> Utterance:
        storage, is_command = storage_of(stored(name))
        origin = matrices.file, matrices.lines[name]
        return Utterance(name, storage, *origin, "", to_end=False, is_command=is_command)

    @cache
    def count_frames(name: str) -> int:
        check_storage(*storage_of(stored(name)), matrices.file, options)
        if name in counts.values:
            return counts.values[name]
        return kaldi_shape(listed(name), matrices.values[name])[0]

    shift = yield from _frame_shift(folder, durations.values, matrices, count_frames)
    listing = matrices  # the file that lists the utterances
    spans: Iterable[tuple[str, _Segment]] = ((x, (x, {})) for x in matrices.values)
    if _has_whole_recordings(folder, matrices):
        if not _find(folder, "frame_shift"):  # a wrong guess would give each text other frames
            yield Problem(matrices.file, 0, None, _NO_FRAME_SHIFT)
            return
        listing = yield from _read_table(folder, "segments", _segment)
        spans = listing.values.items()
    for name, (matrix, span) in spans if shift else ():
        line = listing.lines[name]
        if matrix not in matrices.lines and matrices.intact:
            yield Problem(listing.file, line, name, _absent(matrix, matrices))
        if matrix not in matrices.values or (name not in texts.values and options.strict):
            continue
        try:
            frames = count_frames(matrix)
        except RowError as error:
            yield listed(matrix).problem(str(error))
            continue
        seconds = round(frames * shift, 9)
        features = {"type": "kaldi", "num_frames": frames, "frame_shift": shift}
        features |= {"sampling_rate": 16000, "start": 0, "duration": seconds}  # any rate serves
        start = span.get("offset", 0.0)
        if span and start >= seconds:
            reason = f"the segment starts at {start:g} s, and its features end at {seconds:g} s."
            yield Problem(listing.file, line, name, f"{reason} Check its times, and frame_shift.")
            continue
        yield listed(matrix)._replace(
            id=name,
            file=listing.file,
            line=line,
            text=texts.values.get(name, ""),
            speaker=speakers.values.get(name),
            offset=start,
            duration=round(seconds - start, 9) if span.get("to_end", True) else span["duration"],
            features=json.dumps(features | stored(matrix)),
        )
    if options.strict:
        yield from _unmatched(listing, texts)
        yield from _unmatched(texts, listing)


def _has_whole_recordings(folder: AnyPath, matrices: _Table) -> bool:
    """Whether feats.scp has more of the segments' recordings than of their utterances."""
    file = _find(folder, "segments")
    ids = [line.split()[:2] for line in row_values(read_lines(file))] if file else []
    return sum((x[-1] in matrices.lines) - (x[0] in matrices.lines) for x in ids) > 0


def _frame_shift(
    folder: AnyPath, seconds: dict[str, float], matrices: _Table, count_frames: Callable[[str], int]
) -> Generator[Problem, None, float]:
    """As the folder states it, or as its longest utterance shows. 0 after a problem."""
    if file := _find(folder, "frame_shift"):
        try:
            written = " ".join(row_values(read_lines(file)))
            return check_frame_shift(_seconds(written, "frame_shift"))
        except RowError as error:
            yield Problem(file, 1, None, str(error))
            return 0
    for name in sorted(seconds.keys() & matrices.values, key=lambda n: (-seconds[n], n)):
        with suppress(RowError, ZeroDivisionError):  # its row reports it
            frames = count_frames(name)
            # The roundest that fits, since the windows at the ends are missing.
            shifts = (round(seconds[name] / (frames + 1), digits) for digits in (2, 3, 4))
            fit = (s for s in shifts if s and abs(seconds[name] / s - frames) <= _EDGE_FRAMES)
            return check_frame_shift(next(fit, round(seconds[name] / frames, 4)))
    return _USUAL_SHIFT


def is_kaldi_folder(folder: AnyPath) -> bool:
    return bool(_find(folder, "wav.scp") or _find(folder, "feats.scp"))


def _unmatched(table: _Table, other: _Table) -> Iterator[Problem]:
    for key, line in table.lines.items():
        if other.intact and key not in other.lines:
            yield Problem(table.file, line, key, _absent(key, other))


def _absent(key: str, table: _Table) -> str:
    return f"{key} is not in {table.file}. Add it there or remove this line."


def _read_table(
    folder: AnyPath, name: str, parse: Callable[[str], Any]
) -> Generator[Problem, None, _Table]:
    """Yield the faults of a file and return its table, which is empty if there is no such file."""
    file = _find(folder, name)
    table = _Table(file or str(folder / name), {}, {}, intact=True)
    for entry in read_lines(file) if file else ():
        if isinstance(entry, Problem):
            table = table._replace(intact=False)
            yield entry
            continue
        line, text = entry
        key, *value = text.split(maxsplit=1)
        try:
            if (first := table.lines.setdefault(key, line)) != line:
                raise RowError(f"{key} is already on line {first}. Give each id one line.")
            table.values[key] = parse("".join(value))
        except RowError as error:
            yield Problem(table.file, line, key, str(error))
    return table


def _find(folder: AnyPath, name: str) -> str | None:
    files = (folder / name, folder / f"{name}.gz")
    # A broken link counts, so that a lost `segments` is an error and not another corpus.
    return next((str(file) for file in files if file.is_file() or file.is_symlink()), None)


def _source(value: str, locate: Callable[[str], str]) -> tuple[str, bool]:
    """The audio's path or command, and whether it is a command."""
    if not value:
        raise RowError("the line has no audio path. Write it as RECORDING PATH.")
    if value.endswith("|"):
        return value[:-1].rstrip(), True
    if _ARCHIVE_OFFSET.search(value):
        raise RowError("the audio is inside a Kaldi archive. Write it out as files with wav-copy.")
    return locate(_unquote(value)), False


def _audio_paths(folder: AnyPath) -> Iterator[str]:
    lines = row_values(read_lines(str(_find(folder, "wav.scp"))))
    return (_unquote(line.split(maxsplit=1)[-1]) for line in lines if not line.endswith("|"))


def _matrix_paths(folder: AnyPath) -> Iterator[str]:
    lines = row_values(read_lines(str(_find(folder, "feats.scp"))))
    return (kaldi_entry(line.split(maxsplit=1)[-1]).file for line in lines)


def _unquote(value: str) -> str:
    return value[1:-1] if len(value) > 2 and value[0] == value[-1] and value[0] in "\"'" else value


def _segment(value: str) -> _Segment:
    parts = value.split()
    if len(parts) not in (3, 4):
        remedy = "Write it as UTTERANCE RECORDING START END."
        raise RowError(f"the line has {len(parts) + 1} fields. {remedy}")
    start, end = _seconds(parts[1], "start"), _seconds(parts[2], "end", minimum=_TO_END)
    if end < start and end != _TO_END:
        raise RowError(
            f"the segment ends at {end:g} s, before its start at {start:g} s. "
            "Give its start and its end, not its duration."
        )
    channels = fields.channel_numbers(parts[3], "channel") if parts[3:] else None
    duration = UNKNOWN_DURATION if end == _TO_END else round(end - start, 9)
    span = {"offset": start, "duration": duration, "to_end": end == _TO_END, "channels": channels}
    return parts[0], span
