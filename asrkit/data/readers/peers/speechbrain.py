"""SpeechBrain's JSON: one object, which holds each row under its id."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from asrkit.data.audio.loading import native_rate
from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields, rows
from asrkit.data.readers.json_rows import Json, Row, read_json_rows
from asrkit.data.readers.lines import open_text, parse_rows
from asrkit.data.readers.peers.json_table import row_parser, table_locator
from asrkit.data.records import Items, Problem, RowError, Utterance

_OBJECT_KEY = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:\s*\{)?')  # every string, to keep in step


def is_speechbrain(document: Json, options: ReadOptions) -> bool:
    entries = [*document.values()]
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        return False
    return bool(rows.columns_for(entries[0], "audio")) or options.audio_field in entries[0]


def read_speechbrain(path: str, options: ReadOptions) -> Items:
    entries = [*_entries(path)]

    def whole_files(_: str) -> Iterator[Row | Problem]:
        return (x if isinstance(x, Problem) else (x[0], _without_part(x[1])[0]) for x in entries)

    locate = table_locator(path, options, whole_files)
    parse_row = row_parser(path, locate, options)

    def parse(line: int, original: Json) -> Items:
        row, part = _without_part(original)
        for item in parse_row(line, row):
            yield _part(item, part, options) if part and isinstance(item, Utterance) else item

    return parse_rows(path, entries, parse, lambda row: str(row["id"]))


def _entries(path: str) -> Iterator[Row | Problem]:
    for document in read_json_rows(path):
        if isinstance(document, Problem):
            yield document
            continue
        lines = _lines_of_keys(path)
        for name, entry in document[1].items():
            if not isinstance(entry, dict):
                yield Problem(path, document[0], name, f"{name} is not an object. Remove it.")
                continue
            row = {**entry, "id": name}
            if "length" in row and "duration" not in row:
                row["duration"] = row.pop("length")
            yield lines.get(name, document[0]), row


def _lines_of_keys(path: str) -> dict[str, int]:
    """The JSON parser does not tell them."""
    lines: dict[str, int] = {}
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            for key, opening in _OBJECT_KEY.findall(line):
                with suppress(ValueError):
                    if opening:
                        lines[json.loads(key)] = number
    return lines


def _without_part(row: Json) -> tuple[Json, Json | None]:
    """The audio may be an object with `file`, and with `start` and `stop` in samples."""
    for key, value in row.items():
        if isinstance(value, dict) and "file" in value:
            return {**row, key: value["file"]}, value
    return row, None


def _part(utterance: Utterance, part: Json, options: ReadOptions) -> Utterance:
    start = fields.whole_number(part.get("start", 0), "start")
    stop = fields.whole_number(part.get("stop", start), "stop")  # equal, for the rest of the file
    if start == stop == 0 or options.text_only:
        return utterance
    if stop < start:
        raise RowError(f"the row stops at sample {stop}, before its start. Correct them.")
    if stop > start and utterance.duration > 0:
        with suppress(RowError):  # its length tells the rate, unless that is a rare one
            offset, seconds = rows.span(start, stop, utterance.duration)
            return utterance._replace(offset=offset or 0.0, duration=seconds or 0.0, to_end=False)
    options.check_url(utterance.audio, utterance.file)
    rate = native_rate(Utterance(*utterance[:4]))
    seconds = (stop - start) / rate if stop > start else utterance.duration
    return utterance._replace(offset=start / rate, duration=seconds, to_end=stop == start)
