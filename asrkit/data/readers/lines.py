"""Read a text file by lines, with each failure as a `Problem`."""

import io
import json
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TextIO, TypeVar

from asrkit.data.readers.gunzip import ExpandsTooFar, Gunzip
from asrkit.data.records import Items, Problem, RowError
from asrkit.data.storage.paths import as_path
from asrkit.errors import UserError, first_line

log = logging.getLogger(__name__)

Line = tuple[int, str]  # its number, counted from 1, and its text
Value = TypeVar("Value")
Parsed = TypeVar("Parsed")

# This fits a cut of many hours with its alignments, and stops one line from filling the memory.
MAX_LINE_LENGTH = 16_000_000
READ_ERRORS = (OSError, EOFError, zlib.error, UnicodeError, ExpandsTooFar)
_NOT_TEXT = "this is not UTF-8 or UTF-16 text, or holds a NUL. Save it as plain UTF-8 text."


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    """Bytes that cannot be decoded become lone surrogates, so that an error can name their line."""
    file: Any
    with as_path(path).open("rb") as file:
        raw: Any = io.BufferedReader(Gunzip(file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
        yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape")


def read_lines(path: str, *, strip: bool = True) -> Iterator[Line | Problem]:
    """Yield each line that is not blank, without its line end or, with `strip`, outer spaces."""
    number = 0
    try:
        with open_text(path) as file:
            while line := file.readline(MAX_LINE_LENGTH + 1):
                number += 1
                if len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
                    reason = f"the line is over {MAX_LINE_LENGTH:,} characters long"
                    yield Problem(path, number, None, f"{reason}. Write one row a line.")
                    return  # the line may never end
                # Files joined with `cat` have byte-order marks on later lines too.
                line = line.lstrip("\ufeff").strip(None if strip else "\n")
                if not is_unicode(line):
                    yield Problem(path, number, None, _NOT_TEXT)
                elif line and not line.isspace():
                    yield number, line
    except READ_ERRORS as error:
        yield read_problem(path, number, error)


def read_problem(path: str, lines_read: int, error: Exception) -> Problem:
    """Describe one of `READ_ERRORS`."""
    if isinstance(error, UnicodeError):
        return Problem(path, 0, None, _NOT_TEXT)
    if isinstance(error, ExpandsTooFar):
        return Problem(path, 0, None, str(error))
    if isinstance(error, OSError) and error.strerror:
        reason = f"cannot read it ({error.strerror}). Check the path and its permissions."
        return Problem(path, 0, None, reason)
    reason = f"the gzip data is cut short or damaged ({first_line(error)}). Copy the file again."
    return Problem(path, lines_read + 1, None, reason)


def text_lines(path: str, *, strip: bool = True) -> Iterator[Line]:
    """As `read_lines`, but raise `UserError` at the first problem."""
    for entry in read_lines(path, strip=strip):
        if isinstance(entry, Problem):
            raise UserError(str(entry))
        yield entry


def parse_rows(
    path: str,
    rows: Iterable[tuple[int, Value] | Problem],
    parse: Callable[[int, Value], Iterable[Parsed]],
    id_of: Callable[[Value], str | None] = lambda _: None,
) -> Iterator[Parsed | Problem]:
    """Yield what `parse(line, value)` yields for each row, with a `RowError` as a `Problem`."""
    for row in rows:
        if isinstance(row, Problem):
            yield row
            continue
        try:
            yield from parse(*row)
        except RowError as error:
            yield Problem(path, row[0], id_of(row[1]), str(error))


def said_once(items: Items) -> Items:
    """A fault that every row has is the file's, and becomes one problem."""
    alike: list[Problem] = []
    for item in (items := iter(items)):
        if type(item) is not Problem or (alike and item.reason != alike[0].reason):
            yield from (*alike, item)
            yield from items
            return
        alike.append(item)
    if len(alike) > 1:
        alike = [alike[0]._replace(reason=f"in all {len(alike):,} rows, {alike[0].reason}")]
    yield from alike


@cache
def warn_once(message: str) -> None:
    """A command may look at a file several times."""
    log.warning(message)


def row_values(rows: Iterable[tuple[int, Value] | Problem]) -> Iterator[Value]:
    """The rows without their line numbers, skipping problems."""
    return (row[1] for row in rows if not isinstance(row, Problem))


def is_unicode(text: str) -> bool:
    """False if `text` has lone surrogates, which stand for undecodable bytes, or a NUL."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return "\0" not in text
