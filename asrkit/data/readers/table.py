"""CSV and TSV tables, under the column names that common tools give them."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from more_itertools import consume, peekable

from asrkit.data.options import ReadOptions
from asrkit.data.readers.audio_files import has_audio_suffix
from asrkit.data.readers.lines import parse_rows, read_lines, row_values
from asrkit.data.readers.rows import TABLE_NAMES, assign_columns, audio_locator, columns_for
from asrkit.data.records import Items, Problem, RowError
from asrkit.data.storage.paths import as_path
from asrkit.urls import is_url

DELIMITERS = ("\t", ",", ";", "|")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_MAX_LINES_PER_ROW = 50
_MAX_TITLE_LINES = 20


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    has_quotes: bool


def find_header(path: str, options: ReadOptions) -> Header | None:
    """The first line that names an audio and a text column, or else an audio one, after titles."""

    def has(names: list[str], role: str, chosen: str | None) -> bool:
        is_chosen = chosen is not None and chosen.lower() in map(str.lower, names)
        return is_chosen or bool(columns_for(names, role, TABLE_NAMES))

    found = None
    for entry in islice(read_lines(path, strip=False), _MAX_TITLE_LINES):
        if not isinstance(entry, Problem):
            line, text = entry
            splits = {delimiter: _parse_csv([text], delimiter)[0] for delimiter in DELIMITERS}
            delimiter = max(splits, key=lambda delimiter: sum(map(bool, splits[delimiter])))
            header = Header(line, delimiter, splits[delimiter], has_quotes='"' in text)
            if has(header.names, "audio", options.audio_field):
                if has(header.names, "text", options.text_field):
                    return header
                found = found or header
    return found


def read_table(path: str, options: ReadOptions) -> Items:
    header = find_header(path, options)
    assert header is not None  # or the file would not have been taken for a table
    try:
        columns = assign_columns(header.names, options, TABLE_NAMES)
    except RowError as error:
        yield Problem(path, header.line, None, str(error))
        return
    columns = replace(columns, decimal_comma=header.delimiter == ";")
    places, folder = columns.places, as_path(path).parent

    def list_paths() -> Iterator[object]:
        rows = row_values(_rows(path, header, places["audio"]))
        return (columns.by_role(cells).get("audio") for cells in rows)

    # Common Voice keeps its audio in clips/. At a URL, only the first folder is looked in.
    folders = [folder, folder / "clips"]
    if is_url(path) and header.names[:2] == ["client_id", "path"] and folders[1].is_dir():
        folders.reverse()
    locate = audio_locator(list_paths, *folders, strict=options.strict)

    def parse(line: int, cells: list[str]) -> Items:
        _check_width(cells, header, max(places.values()) + 1, places.get("text"))
        utterance = columns.utterance(cells, path, line, written := cells[places["audio"]])
        if not written:
            raise RowError("the audio cell is empty. Fill it in or remove the row.")
        yield utterance._replace(audio=locate(written))

    yield from parse_rows(path, _rows(path, header, places["audio"]), parse, columns.id_of)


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
