"""`asrkit segment` on an hour of joined LibriSpeech chapters, whose text has been spoilt.

    python -m benchmarks.segment MODEL DATA [--unspoken DATA] [--aligned FILE] [KEY=VALUE...]
    python -m benchmarks.segment MODEL DATA --memory [KEY=VALUE...]

An utterance is a sentence. A tenth of them are dropped from the text, and as many are added from
chapters that are not in the hour, with headings, capitals and punctuation. A segment is exact if
its text is the true words that lie wholly in it, and no true word lies partly in it. Their times
are those of `asrkit align` on the utterances as they were before they were joined.

With --memory: the peak for one hour and for ten, each as one file with its text.
"""

import argparse
import json
import random
import re
import tempfile
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from asrkit.config.composition import split_overrides
from asrkit.data.audio.loading import native_rate
from asrkit.data.audio.vad import measure_levels
from asrkit.data.corpus import Corpus
from asrkit.data.index import open_corpus, open_input
from asrkit.data.records import Utterance
from asrkit.inference.transcript import Transcript, Word
from asrkit.segmentation.loose_text import transcript_of
from asrkit.segmentation.options import SegmentOptions
from asrkit.segmentation.segments import find_segments
from benchmarks.long_audio import joined, peak_of
from benchmarks.measure import table
from benchmarks.processes import asrkit

SPOILT = 0.1  # of the sentences


class TrueWord(NamedTuple):
    word: str
    start: float
    end: float


def chapter_of(utterance: Utterance) -> str:
    return Path(utterance.audio).stem.rpartition("-")[0]


def join(corpus: Corpus, minutes: int, path: Path) -> list[tuple[float, Utterance]]:
    """Write the recording, and return each utterance with its start."""
    starts = []
    with soundfile.SoundFile(path, "w", native_rate(corpus[0]), 1) as file:
        for start, utterance, samples in joined(corpus, minutes):
            file.write(samples)
            starts.append((start, utterance))
    return starts


def spoil(spoken: Sequence[Utterance], unspoken: Sequence[str], seed: int) -> tuple[str, set[int]]:
    """The text, and the places of the utterances that it lacks."""
    rng, count = random.Random(seed), round(SPOILT * len(spoken))
    dropped, added = (set(rng.sample(range(len(spoken)), count)) for _ in range(2))

    def sentence(text: str) -> str:
        *words, last = [x.capitalize() if rng.random() < 0.05 else x for x in text.split()]
        text = " ".join([*(word + "," * (rng.random() < 0.08) for word in words), last])
        text = text[0].upper() + text[1:] + rng.choice("....?!")
        return f"\N{LEFT DOUBLE QUOTATION MARK}{text}\u201d" if rng.random() < 0.1 else text

    blocks, others = [], iter(rng.sample(unspoken, count))
    chapters = groupby(enumerate(spoken), lambda pair: chapter_of(pair[1]))
    for number, (_, chapter) in enumerate(chapters, start=1):
        sentences = []
        for place, utterance in chapter:
            sentences += [sentence(next(others))] if place in added else []
            sentences += [] if place in dropped else [sentence(utterance.text)]
        title = " ".join(rng.choice(unspoken).split()[:4]).title()
        blocks += [f"CHAPTER {number}\n{title}", textwrap.fill(" ".join(sentences), 72)]
    return "\n\n".join(blocks) + "\n", dropped


def judge(
    segments: Sequence[dict], utterances: Sequence[list[TrueWord]], dropped: set[int]
) -> tuple[float, list[dict]]:
    """The share kept of the speech that has its text, and the segments that are not exact."""
    spans = np.array([(x["offset"], x["offset"] + x["duration"]) for x in segments])
    speech = [(x[0].start, x[-1].end) for n, x in enumerate(utterances) if n not in dropped]
    kept = sum(np.diff(spans.clip(start, end)).sum() for start, end in speech)
    words, wrong = [word for own in utterances for word in own], []
    for segment, (start, end) in zip(segments, spans.round(3), strict=True):
        inside = [x for x in words if x.end > start and x.start < end]
        is_whole = all(start <= x.start and x.end <= end for x in inside)
        written = re.findall(r"[\w']+", segment["text"].lower())
        if not (is_whole and written == [x.word for x in inside]):
            wrong.append(segment | {"spoken": " ".join(x.word for x in inside)})
    return kept / np.diff(speech).sum(), wrong


def true_words(
    starts: Iterable[tuple[float, Utterance]], aligned: Iterable[str]
) -> list[list[TrueWord]]:
    """`aligned` has a line for each row of DATA."""
    utterances = []
    for (start, utterance), row in zip(starts, map(json.loads, aligned), strict=False):
        if [word["word"] for word in row["words"]] != utterance.text.split():
            raise SystemExit(f"The alignment of {row['id']} is not that of {utterance.origin}.")
        times = ((x["word"], start + x["start"], start + x["end"]) for x in row["words"])
        utterances.append([TrueWord(word, round(a, 3), round(b, 3)) for word, a, b in times])
    return utterances


def cut_again(audio: Path, hypothesis: Path, keys: list[str]) -> list[dict]:
    """As the command does, from what `asrkit transcribe` has made of the recording."""
    [recording], row = open_input(audio), json.loads(hypothesis.read_text())
    heard = Transcript("", row["text"], [Word(**word) for word in row["words"]])
    options = SegmentOptions(**split_overrides(keys, "segment")[1]["segment"])
    text, levels = transcript_of(recording), measure_levels(recording)
    segments, tally = find_segments(heard, text, levels, recording.duration, options)
    print(tally.describe(), end="\n\n")
    return [asdict(x) | {"offset": x.start, "duration": x.end - x.start} for x in segments]


def accuracy(options: argparse.Namespace, folder: Path) -> str:
    audio, output, corpus = folder / "hour.wav", folder / "hour.jsonl", open_corpus(options.data)
    starts = join(corpus, 60, audio)
    spoken = [utterance for _, utterance in starts]
    chapters = {*map(chapter_of, spoken)}
    others = open_corpus(options.unspoken or options.data)
    unspoken = [x.text for x in others if chapter_of(x) not in chapters]
    if len(spoken) > len(corpus) or len(unspoken) < SPOILT * len(spoken):
        raise SystemExit("DATA needs an hour, and it or --unspoken needs other chapters too.")
    text, dropped = spoil(spoken, unspoken, options.seed)
    audio.with_suffix(".txt").write_text(text, "utf-8")
    rows = [["figure", "value"]]
    if options.hypothesis:
        segments = cut_again(audio, options.hypothesis, options.keys)
    else:
        printed = asrkit("segment", options.model, audio, "-o", output, "--json", *options.keys)
        segments, summary = (
            [*map(json.loads, output.read_bytes().splitlines())],
            json.loads(printed),
        )
        matching, decoding = summary["matching_seconds"], summary["decoding_seconds"]
        ratio = f"{matching / decoding:.2%} ({matching:.1f} s of {decoding:.0f} s)"
        rows.append(["matching time over decoding time", ratio])
    if options.aligned:
        aligned = options.aligned.read_text("utf-8")
    else:
        hardware = [key for key in options.keys if key.startswith(("trainer.", "data."))]
        aligned = asrkit("align", options.model, options.data, *hardware)
    kept, wrong = judge(segments, true_words(starts, aligned.splitlines()), dropped)
    for x in wrong:
        print(f"Not exact, at {x['offset']:.1f} s:\n  text:   {x['text']}\n  spoken: {x['spoken']}")
    exact = len(segments) - len(wrong)
    rows.append(["kept, of the speech that has its text", f"{kept:.1%}"])
    rows.append(["exact segments", f"{exact / len(segments):.1%} ({exact} of {len(segments)})"])
    return table(rows)


def memory(options: argparse.Namespace, folder: Path) -> str:
    corpus, rows = open_corpus(options.data), [["hours", "peak MB", "hours kept", "matching s"]]
    unspoken = [" ".join(x.text.split()[::-1]) for x in corpus] * 100  # DATA may be used up
    for hours in (1, 10):
        audio, output = folder / "long.w64", folder / "long.jsonl"
        text, _ = spoil([x for _, x in join(corpus, 60 * hours, audio)], unspoken, options.seed)
        audio.with_suffix(".txt").write_text(text, "utf-8")
        [done], peak = peak_of(
            "segment", options.model, audio, "-o", output, "--json", *options.keys
        )
        figures = f"{peak:.0f}", f"{done['hours_kept']:.2f}", f"{done['matching_seconds']:.1f}"
        rows.append([str(hours), *figures])
    return table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("data", metavar="DATA", help="a manifest with each chapter's rows in order")
    parser.add_argument("keys", metavar="KEY=VALUE", nargs="*", help="for `asrkit segment`")
    parser.add_argument("--unspoken", metavar="DATA", help="other chapters, if DATA has too few")
    parser.add_argument("--aligned", type=Path, help="the jsonl of `asrkit align MODEL DATA`")
    parser.add_argument(
        "--hypothesis",
        type=Path,
        help="that of `asrkit transcribe` for the hour, to decode nothing",
    )
    parser.add_argument("--folder", type=Path, help="in which to keep the hour and its segments")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.folder or Path(scratch)).mkdir(exist_ok=True)
        print((memory if options.memory else accuracy)(options, folder))


if __name__ == "__main__":
    main()
