"""CSV and TSV tables, under the column names that common tools give them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from more_itertools import consume, peekable

from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.audio_files import has_audio_suffix
from asrkit.data.readers.lines import parse_rows, read_lines, row_values
from asrkit.data.readers.locate import AudioLocator
from asrkit.data.records import UNKNOWN_DURATION, Items, Problem, RowError, Utterance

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
DELIMITERS = ("\t", ",", ";", "|")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_MAX_LINES_PER_ROW = 50
_MAX_TITLE_LINES = 20
_SAME_TIME = 0.02  # seconds
_SAMPLE_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)
Span = tuple[float | None, float | None]  # start and duration, in seconds


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    has_quotes: bool


def find_header(path: str) -> Header | None:
    """The first line that names an audio and a text column, or else an audio one, after titles."""
    found = None
    for entry in islice(read_lines(path, strip=False), _MAX_TITLE_LINES):
        if not isinstance(entry, Problem):
            line, text = entry
            splits = {delimiter: _parse_csv([text], delimiter)[0] for delimiter in DELIMITERS}
            delimiter = max(splits, key=lambda delimiter: sum(map(bool, splits[delimiter])))
            header = Header(line, delimiter, splits[delimiter], has_quotes='"' in text)
            if _columns(header.names, "audio"):
                if _columns(header.names, "text"):
                    return header
                found = found or header
    return found


def read_table(path: str, options: ReadOptions) -> Items:
    header = find_header(path)
    assert header is not None  # or the file would not have been taken for a table
    try:
        columns = _assign_columns(header.names, options)
    except RowError as error:
        yield Problem(path, header.line, None, str(error))
        return
    audio, folder = columns["audio"], Path(path).parent
    others = {n: name for n, name in enumerate(header.names) if name and n not in columns.values()}

    def by_role(cells: list[str]) -> dict[str, str]:
        return {role: cells[n] for role, n in columns.items() if n < len(cells) and cells[n]}

    def list_paths() -> Iterator[object]:
        return (by_role(cells).get("audio") for cells in row_values(_rows(path, header, audio)))

    # Common Voice keeps its audio in clips/.
    locate = AudioLocator(list_paths, folder, folder / "clips", strict=options.strict)

    def parse(line: int, cells: list[str]) -> Items:
        _check_width(cells, header, max(columns.values()) + 1, columns.get("text"))
        row = by_role(cells)
        start, duration = _span(row, header, columns)
        if "audio" not in row:
            raise RowError("the audio cell is empty. Fill it in or remove the row.")
        channel = row.get("channel")
        yield Utterance(
            id=row.get("id", row["audio"]),
            file=path,
            line=line,
            text=fields.clean_text(row.get("text", "")),
            speaker=row.get("speaker"),
            offset=start or 0.0,
            duration=UNKNOWN_DURATION if duration is None else duration,
            to_end=start is None or duration is None,
            channels=fields.channel_numbers(channel, "channel") if channel else None,
            audio=locate(row["audio"]),
            has_own_id="id" in row,
            fields={others[n]: x for n, x in enumerate(cells) if x and n in others} or None,
        )

    def id_of(cells: list[str]) -> str | None:
        return by_role(cells).get("id") or by_role(cells).get("audio")

    yield from parse_rows(path, _rows(path, header, audio), parse, id_of)


def _rows(path: str, header: Header, audio: int) -> Iterator[tuple[int, list[str]] | Problem]:
    """The cells of each row below the header, with the number of the row's first line."""
    lines = peekable(read_lines(path, strip=False))  # a line may start or end with an empty cell
    for entry in lines:
        if isinstance(entry, Problem):
            yield entry
        elif entry[0] > header.line:
            cells = _split(entry[1], lines, header, audio)
            if any(cells) and cells != header.names:  # joined tables repeat their header
                yield entry[0], cells


def _split(line: str, ahead: peekable, header: Header, audio: int) -> list[str]:
    """A row's cells. Any further lines of it are taken from `ahead`. Unpaired quotes are text."""
    cells = [cell.strip() for cell in line.split(header.delimiter)]
    if '"' not in line:
        return cells
    is_open = cells[-1].startswith('"') and cells[-1].count('"') % 2 == 1
    quotes_are_text = header.delimiter == "\t" and not header.has_quotes  # as in Common Voice
    if quotes_are_text and len(cells) == len(header.names) and not is_open:
        # Spreadsheets and pandas quote a cell that holds quotes, even under an unquoted header.
        return [_unquote(cell) if '""' in cell else cell for cell in cells]

    def is_row(text: str) -> bool:
        parts = text.split(header.delimiter)
        return audio < len(parts) and has_audio_suffix(parts[audio].strip('" '))

    # A quoted cell may span lines, but an unpaired quote must not swallow the next row.
    def row_lines() -> Iterator[str]:
        yield f"{line}\n"
        for entry in (entry for n in range(_MAX_LINES_PER_ROW) for entry in ahead[n : n + 1]):
            if isinstance(entry, Problem) or (is_row(line) and is_row(entry[1])):
                return
            yield f"{entry[1]}\n"

    parsed, count = _parse_csv(row_lines(), header.delimiter)
    if parsed and (count == 1 or len(parsed) == len(header.names)):
        consume(ahead, count - 1)
        return parsed
    return [*map(_unquote, cells)]


def _parse_csv(lines: Iterable[str], delimiter: str) -> tuple[list[str], int]:
    """The first row's cells, or none if it is not valid CSV, and the number of lines it took."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        return [cell.strip() for cell in next(reader)], reader.line_num
    except csv.Error:
        return [], 1


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _columns(names: list[str], role: str) -> list[int]:
    bare = [time["name"] if (time := _TIME_NAME.fullmatch(b)) else b for b in map(_bare, names)]
    matches = ([n for n, name in enumerate(bare) if name in g.split()] for g in NAMES[role])
    return next(filter(None, matches), [])


def _check_width(cells: list[str], header: Header, needed: int, text: int | None) -> None:
    """A cell too many or too few shifts the others, which could cut a transcript short."""
    names = header.names
    after_text = slice(0) if text is None else slice(text + 1, text + 2)
    spilt = any(cells[after_text]) and not any(names[after_text])
    # Further empty cells are harmless only if the transcript cannot have pushed the others along.
    pushed = len(cells) > len(names) and (any(cells[len(names) :]) or any(names[(text or 0) + 1 :]))
    if len(cells) < needed or spilt or pushed:
        raise RowError(
            f"the row has {len(cells)} cells and the header {sum(map(bool, names))}. Give it each "
            f"column, and quote any cell that holds {header.delimiter!r}."
        )


def _assign_columns(names: list[str], options: ReadOptions) -> dict[str, int]:
    columns = {}
    for role in NAMES:
        found = _columns(names, role)
        if len(found) > 1:
            rivals = " and ".join(repr(names[n]) for n in found)
            raise RowError(f"the columns {rivals} could each be the {role}. Rename all but one.")
        if found:
            columns[role] = found[0]
    for name in (name for n, name in enumerate(names) if n not in columns.values()):
        if "start" not in columns and _LIKE_A_BOUND.search(name.lower()):
            raise RowError(
                f"the column {name!r} may bound a part of the audio. If so, give the columns start "
                "and end in seconds; if not, rename it."
            )
    if "end" in columns and "start" not in columns:
        raise RowError("there is an end column but no start. Name the start's column start.")
    if options.strict and "text" not in columns:
        cause = f"no column holds transcripts (the columns are: {', '.join(names)})"
        raise RowError(f"{cause}. Name that column text.")
    return columns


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
