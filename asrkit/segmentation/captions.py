"""Read the text of a SubRip or WebVTT file. Its times are often off, so they are not used."""

import re
from collections.abc import Iterable, Iterator

from more_itertools import split_when

from asrkit.data.readers.lines import Line, text_lines
from asrkit.errors import UserError
from asrkit.logs import printable
from asrkit.urls import redacted

SHORTEST_REPEAT, LONGEST_REPEAT = 3, 100  # words, if not whole lines. Speakers often repeat fewer
_TIME = r"-?(?:\d+:)?\d+:\d+(?:[.,]\d+)?"
_TIMING = re.compile(rf"{_TIME}\s*-->\s*{_TIME}(?:\s.*)?")
# A cue's text may have times of day, as in "9:30 - 10:30", and arrows.
_LIKE_TIMING = re.compile(rf"{_TIME}(?<=[.,]\d{{3}})\W+{_TIME}|.*(?:{_TIME}\s*-->|-->\s*{_TIME})")
_NO_CUE = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)")  # WebVTT's other blocks


def read_cues(path: str, *, is_vtt: bool) -> list[list[str]]:
    """Each cue's lines, with their markup. A malformed file raises `UserError`."""
    lines = [*text_lines(path)]
    if is_vtt and lines and not lines[0][1].startswith("WEBVTT"):
        raise _malformed(path, lines[0], "the word WEBVTT")
    point = "." if is_vtt else ","
    timing = f"a cue's times, as in 00:01:02{point}500 --> 00:01:04{point}000,"
    cues: list[list[str]] = []
    for block in split_when(lines, lambda line, following: following[0] > line[0] + 1):
        is_timed = [bool(_TIMING.fullmatch(text)) for _, text in block]
        if is_vtt and _NO_CUE.match(block[0][1]):
            if not any(is_timed):
                continue
            block = block[is_timed.index(True) :]
        elif not any(is_timed[:2]):  # the first line may name the cue
            is_numbered = block[0][1].isdecimal()
            # Automatic captions have a line of one space between a cue's times and its text.
            if is_numbered or not cues or cues[-1]:
                raise _malformed(path, block[is_numbered and len(block) > 1], timing)
        elif not is_timed[0]:
            block = block[1:]
        for line in block:
            if _TIMING.fullmatch(line[1]):
                if line != block[0] and cues[-1] and cues[-1][-1].isdecimal():
                    cues[-1].pop()  # this cue's number, with no blank line before it
                cues.append([])
            elif _LIKE_TIMING.match(line[1]):
                raise _malformed(path, line, timing)
            else:
                cues[-1].append(line[1])
    return cues


def without_repeats(cues: Iterable[list[str]]) -> Iterator[str]:
    """The cues' lines. A rolling caption starts with the last lines or words of the one before."""
    previous: list[str] = []
    for cue in filter(None, cues):
        text = "\n".join(cue)
        words = " ".join(previous).split()[-LONGEST_REPEAT:]
        endings = [" ".join(previous[n:]) for n in range(len(previous))]
        endings += [" ".join(words[-n:]) for n in range(SHORTEST_REPEAT, len(words))]
        start = f"{' '.join(cue)} "
        repeated = max((x for x in endings if start.startswith(f"{x} ")), key=len, default="")
        yield from filter(None, text[len(repeated) :].strip().split("\n"))
        previous = cue


def _malformed(path: str, line: Line, expected: str) -> UserError:
    return UserError(
        f"{redacted(path)}:{line[0]}: {expected} should stand here, and not "
        f"{printable(line[1][:60])!r}. Correct the line, or save the words alone as a .txt file."
    )
