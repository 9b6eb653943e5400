"""CSV and TSV tables, under the column names that common tools give them."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from asrkit.data.readers import fields
from asrkit.data.readers.audio_files import has_audio_suffix
from asrkit.data.readers.csv_rows import DELIMITERS, split_quoted, split_rows
from asrkit.data.readers.lines import read_lines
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
    "duration": ("duration",),
    "start": ("start begin onset offset",),
    "end": ("end stop",),
    "channel": ("channel",),
}
TIMES = ("start", "end", "duration")
# A time's name may go on with "time", and with a unit.
_TIME_NAME = re.compile(
    r"(?P<name>duration|start|begin|onset|offset|end|stop)(time)?(in)?"
    r"((?P<thousandths>ms|msec|milliseconds)|s|sec|secs|seconds)?"
)
_LIKE_A_BOUND = re.compile(r"(?<![a-z])(start|begin|onset|end|stop)(?![a-z])")
_MOST_TITLE_LINES = 20
_SAME_TIME = 0.02  # seconds
_SAMPLE_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)


Span = tuple[float | None, float | None]  # start and duration, in seconds


class Header(NamedTuple):
    line: str
    delimiter: str
    names: list[str]


def find_header(path: str) -> tuple[int, Header] | None:
    """The first line that names an audio and a text column, or else an audio one, after titles."""
    found = None
    for entry in islice(read_lines(path, strip=False), _MOST_TITLE_LINES):
        if not isinstance(entry, Problem):
            splits = [Header(entry[1], d, split_quoted(entry[1], d) or []) for d in DELIMITERS]
            header = max(splits, key=lambda split: sum(map(bool, split.names)))
            if _columns(header.names, "audio"):
                if _columns(header.names, "text"):
                    return entry[0], header
                found = found or (entry[0], header)
    return found


def read_table(path: str, *, strict: bool) -> Iterator[Utterance | Problem]:
    found = find_header(path)
    assert found is not None  # or it would not have been taken for a table
    header_line, header = found
    # Not stripped, since a line may start or end with an empty cell.
    lines = (
        x for x in read_lines(path, strip=False) if isinstance(x, Problem) or x[0] > header_line
    )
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
            _check_width(cells, header, max(columns.values()) + 1, columns.get("text"))
            yield _utterance(row, _span(row, header, columns), path, line, locate)
        except RowError as error:
            yield Problem(path, line, row.get("id", row.get("audio")), str(error))


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _columns(names: list[str], role: str) -> list[int]:
    bare = [time["name"] if (time := _TIME_NAME.fullmatch(b)) else b for b in map(_bare, names)]
    matches = ([n for n, name in enumerate(bare) if name in g.split()] for g in NAMES[role])
    return next(filter(None, matches), [])


def _check_width(cells: list[str], header: Header, needed: int, text: int | None) -> None:
    """A cell too many or too few shifts the others, which could cut a transcript short."""
    names = header.names
    spilt = (
        text is not None and any(cells[text + 1 : text + 2]) and not any(names[text + 1 : text + 2])
    )
    # Further empty cells are harmless only if the transcript cannot have pushed the others along.
    pushed = len(cells) > len(names) and (any(cells[len(names) :]) or any(names[(text or 0) + 1 :]))
    if len(cells) < needed or spilt or pushed:
        raise RowError(
            f"the row has {len(cells)} cells and the header {sum(map(bool, names))}. Give it each "
            f"column, and quote any cell that holds {header.delimiter!r}."
        )


def _assign_columns(names: list[str], *, strict: bool) -> dict[str, int]:
    columns = {}
    for role in NAMES:
        found = _columns(names, role)
        if len(found) > 1:
            rivals = " and ".join(repr(names[n]) for n in found)
            raise RowError(f"the columns {rivals} could each be the {role}. Rename all but one.")
        columns.update({role: found[0]} if found else {})
    for number, name in enumerate(names):
        if (
            number not in columns.values()
            and "start" not in columns
            and _LIKE_A_BOUND.search(name.lower())
        ):
            raise RowError(
                f"the column {name!r} may bound a part of the audio. If so, give the columns start "
                "and end in seconds; if not, rename it."
            )
    if "end" in columns and "start" not in columns:
        raise RowError("there is an end column but no start. Name the start's column start.")
    if strict and "text" not in columns:
        raise RowError(
            f"no column holds transcripts (the columns are: {', '.join(names)}). "
            "Name that column text."
        )
    return columns


def _utterance(
    row: dict[str, str], span: Span, path: str, line: int, locate: Callable[[str], str]
) -> Utterance:
    if "audio" not in row:
        raise RowError("the audio cell is empty. Fill it in or remove the row.")
    start, duration = span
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


def _span(row: dict[str, str], header: Header, columns: dict[str, int]) -> Span:
    def seconds(role: str) -> float:
        name = _TIME_NAME.fullmatch(_bare(header.names[columns[role]]))
        value = fields.seconds(row[role], role, decimal_comma=header.delimiter == ";")
        return value / 1000 if name and name["thousandths"] else value

    start, end, duration = (seconds(role) if role in row else None for role in TIMES)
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
