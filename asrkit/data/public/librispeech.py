"""LibriSpeech and Mini LibriSpeech, read by lhotse's recipe."""

from collections.abc import Iterator
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

from lhotse.recipes.librispeech import LIBRISPEECH, MINI_LIBRISPEECH, prepare_librispeech

from asrkit.data.public.download import fetch_folder
from asrkit.data.records import Utterance
from asrkit.errors import UserError, did_you_mean, first_line

URL = "https://www.openslr.org/resources"
RESOURCES = dict.fromkeys(LIBRISPEECH, 12) | dict.fromkeys(MINI_LIBRISPEECH, 31)
DEFAULT_PARTS = ["train-clean-100", "dev-clean", "test-clean"]
HEADER_READERS = 8  # threads


def prepare(
    folder: Path, source: Path | None, url: str | None, parts: list[str] | None
) -> Iterator[tuple[str, list[Utterance]]]:
    root = source or folder
    if (root / "LibriSpeech").is_dir() or not (source or _parts_in(root)):
        root /= "LibriSpeech"
    if parts == ["all"]:
        parts = list(LIBRISPEECH)
    parts = parts or _parts_in(root) or DEFAULT_PARTS
    for part in parts:
        if part not in RESOURCES:
            hint = did_you_mean(part, RESOURCES)
            raise UserError(f"There is no part {part}.{hint} Parts: all, {', '.join(RESOURCES)}.")
        if source and not (root / part).is_dir():
            raise UserError(f"{root}: there is no {part} here. Give --from LibriSpeech's folder.")
    for part in parts:
        if not (root / part).is_dir():
            address = f"{url or f'{URL}/{RESOURCES[part]}'}/{part}.tar.gz"
            fetch_folder(address, f"LibriSpeech/{part}", root / part, folder)
        yield part, _read(root.absolute(), part)


def _parts_in(root: Path) -> list[str]:
    return [part for part in RESOURCES if (root / part).is_dir()]


def _read(root: Path, part: str) -> list[Utterance]:
    try:
        with redirect_stderr(StringIO()):  # three progress bars a part, which cannot be turned off
            found = prepare_librispeech(root, None, [part], None, "lower", HEADER_READERS)[part]
    except Exception as error:  # lhotse asserts, and its decoders raise what they like
        raise UserError(
            f"{root / part}: lhotse cannot read it ({first_line(error)}). Unpack it again."
        ) from error
    listed = sum(len(file.read_bytes().splitlines()) for file in (root / part).rglob("*.trans.txt"))
    if missing := listed - len(found["supervisions"]):  # which lhotse passes over
        raise UserError(
            f"{root / part}: {missing} of its audio files are missing. Unpack it again."
        )
    audio = {recording.id: recording.sources[0].source for recording in found["recordings"]}
    return sorted(
        Utterance(s.id, audio[s.recording_id], "", 0, s.text, s.speaker, duration=s.duration)
        for s in found["supervisions"]
    )
