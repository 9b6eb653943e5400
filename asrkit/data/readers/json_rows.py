"""Read the objects of a JSON Lines file or of a JSON document, each with its line number."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from asrkit.data.readers.lines import READ_ERRORS, Line, open_text, read_lines, read_problem
from asrkit.data.records import Problem
from asrkit.errors import first_line

Json = dict[str, Any]
Row = tuple[int, Json]

MAX_DOCUMENT_LENGTH = 500_000_000  # characters; a document is held in memory whole
_decoder = json.JSONDecoder(strict=False)  # allows a raw tab inside a transcript
_DOCUMENT_START = re.compile(r"\{$|\[\s*(\{|\]?$)")
_ROW_START = re.compile(r"[^\s,\[\]\ufeff]")
_USE_JSON_LINES = "Write one complete {...} object a line."


def read_json_rows(path: str) -> Iterator[Row | Problem]:
    return _read_document(path) if is_document(path) else parse_json_lines(path, read_lines(path))


def is_document(path: str) -> bool:
    """Whether the file is an array or has indented objects, and so is not JSON Lines."""
    first = next(read_lines(path), (0, ""))
    return not isinstance(first, Problem) and bool(_DOCUMENT_START.match(first[1]))


def parse_json_lines(path: str, lines: Iterable[Line | Problem]) -> Iterator[Row | Problem]:
    for entry in lines:
        if isinstance(entry, Problem):
            yield entry
            continue
        try:
            yield _row(path, entry[0], _decoder.decode(entry[1]))
        except (ValueError, RecursionError) as error:
            yield Problem(path, entry[0], None, f"{_cause(error)}. {_USE_JSON_LINES}")


def _read_document(path: str) -> Iterator[Row | Problem]:
    """Decode one object at a time, since `json.load` would not give their line numbers."""
    line, start, end = 1, 0, 0
    try:
        with open_text(path) as file:
            text = file.read(MAX_DOCUMENT_LENGTH + 1)
        if len(text) > MAX_DOCUMENT_LENGTH:
            raise ValueError(f"it does not end within {MAX_DOCUMENT_LENGTH:,} characters")
        while found := _ROW_START.search(text, end):
            line, start = line + text.count("\n", start, found.start()), found.start()
            value, end = _decoder.raw_decode(text, start)
            yield _row(path, line, value)
        if re.match(r"\s*\[", text) and "]" not in text[end:]:
            raise ValueError("the array ends too soon")
    except READ_ERRORS as error:
        yield read_problem(path, 0, error)
    except (ValueError, RecursionError) as error:
        reason = f"{_cause(error)}. Fix it to read the rest, or write one object a line."
        yield Problem(path, getattr(error, "lineno", line), None, reason)


def _row(path: str, line: int, value: object) -> Row | Problem:
    if isinstance(value, dict):
        return line, value
    return Problem(path, line, None, f"this is not a JSON object. {_USE_JSON_LINES}")


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"this is not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno})"
    return f"this is not usable JSON ({first_line(error)})"
