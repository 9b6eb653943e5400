"""Carnegie Mellon University's AN4: spelled names, numbers and commands. lhotse has no recipe."""

import re
from collections.abc import Iterator
from pathlib import Path

from asrkit.data.audio.loading import with_duration
from asrkit.data.public.download import fetch_folder
from asrkit.data.readers.lines import text_lines
from asrkit.data.records import RowError, Utterance
from asrkit.errors import UserError

URL = "https://dldata-public.s3.us-east-2.amazonaws.com"
ARCHIVE = "an4_sphere.tar.gz"
DEV_SPEAKER_STRIDE = 10  # AN4 has no dev part, so it comes out of train
_LINE = re.compile(r"(?:<s>)?(?P<text>.*?)(?:</s>)?\s*\((?P<id>[\w-]+)\)")


def prepare(
    folder: Path, source: Path | None, url: str | None, parts: list[str] | None
) -> Iterator[tuple[str, list[Utterance]]]:
    if parts:
        raise UserError("AN4 is prepared whole. Leave --parts out.")
    base = source or folder
    root = base if (base / "etc").is_dir() else base / "an4"
    if not root.is_dir():
        if source:
            raise UserError(f"{source}: there is no etc/ here. Give --from AN4's folder.")
        fetch_folder(f"{url or URL}/{ARCHIVE}", "an4", root, folder)
    audio = {f.stem: f for kind in ("sph", "wav") for f in root.absolute().glob(f"wav/**/*.{kind}")}
    train, test = (list(_read(root, part, audio)) for part in ("train", "test"))
    speakers = sorted({str(utterance.speaker) for utterance in train})
    held_out = speakers[DEV_SPEAKER_STRIDE - 1 :: DEV_SPEAKER_STRIDE] or speakers[-1:]
    yield "train", [utterance for utterance in train if utterance.speaker not in held_out]
    yield "dev", [utterance for utterance in train if utterance.speaker in held_out]
    yield "test", test


def _read(root: Path, part: str, audio: dict[str, Path]) -> Iterator[Utterance]:
    file = str(root / f"etc/an4_{part}.transcription")
    for line, content in text_lines(file):
        try:
            if (match := _LINE.fullmatch(content)) is None:
                raise RowError(f"it has no (id). Unpack {ARCHIVE} again.")
            if (path := audio.get(name := match["id"])) is None:
                raise RowError(f"there is no .sph or .wav file for {name}. Unpack {ARCHIVE} again.")
            text = " ".join(match["text"].lower().split())
            yield with_duration(Utterance(name, str(path), file, line, text, path.parent.name))
        except RowError as error:
            raise UserError(f"{file}:{line}: {error}") from error
