"""NeMo manifests: one JSON object a line, with `audio_filepath` and `text`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asrkit.data.readers import fields
from asrkit.data.readers.lines import read_json_lines
from asrkit.data.readers.locate import audio_locator
from asrkit.data.records import UNKNOWN_DURATION, Problem, RowError, Utterance


def read_nemo(path: str, *, strict: bool) -> Iterator[Utterance | Problem]:
    locate = audio_locator(Path(path).parent, strict=strict)
    for entry in read_json_lines(path):
        if isinstance(entry, Problem):
            yield entry
            continue
        line, row = entry
        name = None
        try:
            audio = fields.string(fields.required(row, "audio_filepath"), "audio_filepath")
            name = fields.label(row.get("id"), "id") or audio
            offset, duration = _optional_seconds(row, "offset"), _optional_seconds(row, "duration")
            yield Utterance(
                id=name,
                file=path,
                line=line,
                text=fields.transcript(row, strict=strict),
                speaker=fields.label(row.get("speaker", row.get("speaker_id")), "speaker"),
                offset=offset or 0.0,
                duration=UNKNOWN_DURATION if duration is None else duration,
                # Without an offset the transcript is of the whole file, whatever the duration says.
                to_end=offset is None or duration is None,
                channels=_channels(row),
                audio=locate(audio),
            )
        except RowError as error:
            yield Problem(path, line, name, str(error))


def _optional_seconds(row: dict[str, Any], key: str) -> float | None:
    value = row.get(key)
    return None if value is None else fields.seconds(value, key)


def _channels(row: dict[str, Any]) -> tuple[int, ...] | None:
    key = "channel_selector" if "channel_selector" in row else "channel"
    value = row.get(key)
    return None if value in (None, "average") else fields.channel_numbers(value, key)
