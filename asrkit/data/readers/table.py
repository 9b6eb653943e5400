"""CSV and TSV tables, under the column names that common tools give them."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from asrkit.data.readers import fields
from asrkit.data.readers.audio_files import has_audio_suffix
from asrkit.data.readers.cells import DELIMITERS, split_quoted, split_rows
from asrkit.data.readers.lines import Line, read_lines
from asrkit.data.readers.locate import audio_locator
from asrkit.data.records import UNKNOWN_DURATION, Problem, RowError, Utterance

# Each role's names, without case, spaces or punctuation. A later group counts only where no
# column has a name from an earlier one.
NAMES = {
    "audio": (
        "audiofilepath audiopath audiofile audio wav wavpath wavfile wavfilename",
        "path filepath",
        "file filename",
    ),
    "text": (
        "text sentence transcript transcription wrd words",
        "normalizedtext normalisedtext tgttext",
    ),
    "id": ("id uttid utteranceid segmentid",),
    "speaker": ("speaker speakerid spkid spk", "clientid"),
    "duration": ("duration durations durationsec durationseconds",),
    "milliseconds": ("durationms",),
    "start": ("offset", "start starts starttime begin"),
    "end": ("end ends endtime stop",),
    "channel": ("channel",),
}
_MOST_TITLE_LINES = 20
_SAME_TIME = 0.02  # seconds
_SAMPLE_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)


class Header(NamedTuple):
    line: str
    delimiter: str
    names: list[str]


def find_header(lines: Iterator[Line | Problem]) -> tuple[int, Header] | None:
    """The first line that names an audio column. Titles may come before it."""
    for entry in islice(lines, _MOST_TITLE_LINES):
        if not isinstance(entry, Problem):
            splits = [Header(entry[1], d, split_quoted(entry[1], d) or []) for d in DELIMITERS]
            header = max(splits, key=lambda split: sum(map(bool, split.names)))
            if _columns(header.names, "audio"):
                return entry[0], header
    return None


def read_table(path: str, *, strict: bool) -> Iterator[Utterance | Problem]:
    lines = read_lines(path, strip=False)  # a line may start or end with an empty cell
    found = find_header(lines)
    assert found is not None  # or it would not have been taken for a table
    header_line, header = found
    try:
        columns = _assign_columns(header.names, strict=strict)
    except RowError as error:
        yield Problem(path, header_line, None, str(error))
        return
    # Common Voice keeps its audio in clips/.
    locate = audio_locator(Path(path).parent, Path(path).parent / "clips", strict=strict)
    needed = max(columns["audio"], columns.get("text", 0)) + 1

    def is_row(cells: list[str]) -> bool:
        return len(cells) >= needed and has_audio_suffix(cells[columns["audio"]].strip('"'))

    for entry in split_rows(lines, header.line, header.delimiter, is_row):
        if isinstance(entry, Problem):
            yield entry
            continue
        line, cells = entry
        if not any(cells) or cells == header.names:  # joined tables repeat their header
            continue
        row = {role: cells[n] for role, n in columns.items() if n < len(cells) and cells[n]}
        try:
            if len(cells) < needed or any(cells[len(header.names) :]):
                raise RowError(
                    f"the row has {len(cells)} cells and the header {len(header.names)}. Give it "
                    f"each column, and quote any cell that holds {header.delimiter!r}."
                )
            yield _utterance(row, path, line, locate, header.delimiter)
        except RowError as error:
            yield Problem(path, line, row.get("id", row.get("audio")), str(error))


def _columns(names: list[str], role: str) -> list[int]:
    bare = [re.sub(r"[\W_]", "", name).lower() for name in names]
    matches = ([n for n, name in enumerate(bare) if name in g.split()] for g in NAMES[role])
    return next(filter(None, matches), [])


def _assign_columns(names: list[str], *, strict: bool) -> dict[str, int]:
    columns = {}
    for role in NAMES:
        found = _columns(names, role)
        if len(found) > 1:
            rivals = " and ".join(repr(names[n]) for n in found)
            raise RowError(f"the columns {rivals} could each be the {role}. Rename all but one.")
        columns.update({role: found[0]} if found else {})
    if strict and "text" not in columns:
        raise RowError(
            f"no column holds transcripts (the columns are: {', '.join(names)}). "
            "Name that column text."
        )
    return columns


def _utterance(
    row: dict[str, str], path: str, line: int, locate: Callable[[str], str], delimiter: str
) -> Utterance:
    if "audio" not in row:
        raise RowError("the audio cell is empty. Fill it in or remove the row.")
    start, duration = _span(row, decimal_comma=delimiter == ";")
    return Utterance(
        id=row.get("id", row["audio"]),
        file=path,
        line=line,
        text=fields.clean_text(row.get("text", "")),
        speaker=row.get("speaker"),
        offset=start or 0.0,
        duration=UNKNOWN_DURATION if duration is None else duration,
        to_end=start is None or duration is None,
        channels=fields.channel_numbers(row["channel"], "channel") if "channel" in row else None,
        audio=locate(row["audio"]),
        has_own_id="id" in row,
    )


def _span(row: dict[str, str], *, decimal_comma: bool) -> tuple[float | None, float | None]:
    start, end, duration, milliseconds = (
        fields.seconds(row[role], role, decimal_comma=decimal_comma) if role in row else None
        for role in ("start", "end", "duration", "milliseconds")
    )
    if duration is None and milliseconds is not None:
        duration = milliseconds / 1000
    if end is None:
        return start, duration
    start = start or 0.0
    if end < start:
        raise RowError(f"the row ends at {end:g}, before its start at {start:g}. Correct them.")
    if duration is None or abs(end - start - duration) < _SAME_TIME:
        return start, round(end - start, 9)
    for rate in _SAMPLE_RATES:  # SpeechBrain counts start and stop in samples
        if abs((end - start) / rate - duration) < min(_SAME_TIME, duration / 100):
            return start / rate, (end - start) / rate
    raise RowError(
        f"from {start:g} to {end:g} is not the row's duration, {duration:g} s. "
        "Give all three in seconds."
    )
