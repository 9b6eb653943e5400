"""Split a table's lines into cells, whether or not its writer quoted them.

A stray quote must not swallow the rows after it, which a CSV parser given the whole file would let
it do. So each line is parsed alone, and joined to the next only if that cannot be a row itself.
"""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from asrkit.data.readers.lines import Line
from asrkit.data.records import Problem

DELIMITERS = ("\t", ",", ";", "|")
_MOST_LINES_A_ROW = 50
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


def split_quoted(line: str, delimiter: str) -> list[str] | None:
    """The cells by the rules of CSV, or None if the line breaks them."""
    try:
        [cells] = csv.reader([line], delimiter=delimiter, strict=True, skipinitialspace=True)
    except csv.Error:
        return None
    return [cell.strip() for cell in cells]


def split_rows(
    lines: Iterator[Line | Problem],
    header: str,
    delimiter: str,
    is_row: Callable[[list[str]], bool],
) -> Iterator[tuple[int, list[str]] | Problem]:
    width = len(split_quoted(header, delimiter) or ())
    # Tab-separated files, Common Voice's above all, mostly quote nothing: their quotes are text.
    quotes_are_text = delimiter == "\t" and '"' not in header
    ahead: deque[Line | Problem] = deque()

    def plain(line: str) -> list[str]:
        return [cell.strip() for cell in line.split(delimiter)]

    def continued(line: str) -> list[str] | None:
        """The cells of a row with a line break inside its quotes."""
        alone = plain(line)
        for count in range(1, _MOST_LINES_A_ROW):
            ahead.extend(islice(lines, max(0, count - len(ahead))))
            if len(ahead) < count or isinstance(entry := ahead[count - 1], Problem):
                return None
            if len(line) > csv.field_size_limit() or (is_row(plain(entry[1])) and is_row(alone)):
                return None
            line = f"{line} {entry[1]}"
            if (cells := split_quoted(line, delimiter)) and len(cells) == width:
                for _ in range(count):
                    ahead.popleft()
                return cells
        return None

    while (entry := ahead.popleft() if ahead else next(lines, None)) is not None:
        if isinstance(entry, Problem):
            yield entry
            continue
        number, line = entry
        cells = plain(line)
        if '"' in line and quotes_are_text and len(cells) == width and not _opens_a_quote(cells):
            cells = [_unquote_if_escaped(cell) for cell in cells]
        elif '"' in line:
            cells = split_quoted(line, delimiter) or continued(line) or [*map(_unquote, cells)]
        yield number, cells


def _opens_a_quote(cells: list[str]) -> bool:
    return cells[-1].startswith('"') and cells[-1].count('"') % 2 == 1


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _unquote_if_escaped(cell: str) -> str:
    """Spreadsheets and pandas quote a cell that holds quotes, and double those."""
    return _unquote(cell) if '""' in cell else cell
