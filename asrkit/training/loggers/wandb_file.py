"""Read an offline W&B run's file, a log in LevelDB's format for which wandb offers no reader."""

import importlib
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BLOCK, HEADER = 32768, 7  # bytes; the file and each fragment of a record have a header
WHOLE, LAST = 1, 4  # the kinds of fragment that end a record
STEP = "trainer/global_step"


def records_in(path: Path) -> Iterator[Any]:
    messages = importlib.import_module("wandb.proto.wandb_internal_pb2")  # an optional package
    data, place, record = path.read_bytes(), HEADER, b""
    while place + HEADER <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, place)
        record += data[place + HEADER : place + HEADER + size]
        place += HEADER + size
        if kind in (WHOLE, LAST) and place <= len(data):
            yield messages.Record.FromString(record)
            record = b""
        if (padding := -place % BLOCK) < HEADER:
            place += padding


def last_steps_in(path: Path) -> dict[str, int]:
    """By metric."""
    steps: dict[str, int] = {}
    for record in records_in(path):
        row = {item.key or item.nested_key[0]: item.value_json for item in record.history.item}
        if STEP in row:
            steps |= dict.fromkeys(row, json.loads(row[STEP]))
    return steps
