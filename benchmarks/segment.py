"""`asrkit segment` on an hour of joined LibriSpeech chapters, whose text has been spoilt.

    python -m benchmarks.segment MODEL DATA [--unspoken DATA] [--aligned FILE] [KEY=VALUE...]
    python -m benchmarks.segment MODEL DATA --memory [KEY=VALUE...]

An utterance is a sentence. A tenth of them are dropped from the text, and as many are added from
chapters that are not in the hour, with headings, capitals and punctuation. A segment is exact if
its text is the true words that lie wholly in it, and no true word lies partly in it. Their times
are those of `asrkit align` on the utterances as they were before they were joined.

With --memory: the peak for one hour and for ten, each one file of DATA's utterances in random
order, with its spoilt text.
"""

import argparse
import json
import random
import re
import tempfile
import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from more_itertools import peekable, repeatfunc

from asrkit.data.audio.loading import load_audio, native_rate
from asrkit.data.index import open_corpus
from asrkit.data.records import Utterance
from benchmarks.long_audio import peak_of
from benchmarks.measure import table
from benchmarks.processes import asrkit

SPOILT = 0.1  # of the sentences


class TrueWord(NamedTuple):
    word: str
    start: float
    end: float


def chapter_of(utterance: Utterance) -> str:
    return Path(utterance.audio).stem.rpartition("-")[0]


def join(utterances: Iterable[Utterance], hours: int, path: Path) -> list[tuple[float, Utterance]]:
    """Write the recording, and return each utterance with its start."""
    starts, utterances = [], peekable(utterances)
    rate = native_rate(utterances.peek())
    with soundfile.SoundFile(path, "w", rate, 1) as file:
        for utterance in takewhile(lambda _: file.frames < 3600 * hours * rate, utterances):
            starts.append((file.frames / rate, utterance))
            file.write(load_audio(utterance, rate))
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


def accuracy(options: argparse.Namespace, folder: Path) -> str:
    audio, output, corpus = folder / "hour.wav", folder / "hour.jsonl", open_corpus(options.data)
    starts = join(corpus, 1, audio)
    spoken = [utterance for _, utterance in starts]
    chapters = {*map(chapter_of, spoken)}
    others = open_corpus(options.unspoken or options.data)
    unspoken = [x.text for x in others if chapter_of(x) not in chapters]
    if soundfile.info(audio).duration < 3600 or len(unspoken) < SPOILT * len(spoken):
        raise SystemExit("DATA needs an hour, and it or --unspoken needs other chapters too.")
    if options.aligned:
        aligned = options.aligned.read_text("utf-8")
    else:
        hardware = [key for key in options.keys if key.startswith(("trainer.", "data."))]
        aligned = asrkit("align", options.model, options.data, *hardware)
    truth = true_words(starts, aligned.splitlines())
    text, dropped = spoil(spoken, unspoken, options.seed)
    audio.with_suffix(".txt").write_text(text, "utf-8")
    printed = asrkit("segment", options.model, audio, "-o", output, "--json", *options.keys)
    segments, summary = [*map(json.loads, output.read_bytes().splitlines())], json.loads(printed)
    matching, decoding = summary["matching_seconds"], summary["decoding_seconds"]
    ratio = f"{matching / decoding:.2%} ({matching:.1f} s of {decoding:.0f} s)"
    rows = [["figure", "value"], ["matching time over decoding time", ratio]]
    kept, wrong = judge(segments, truth, dropped)
    for x in wrong:
        print(f"Not exact, at {x['offset']:.1f} s:\n  text:   {x['text']}\n  spoken: {x['spoken']}")
    exact = len(segments) - len(wrong)
    rows.append(["kept, of the speech that has its text", f"{kept:.1%}"])
    rows.append(["exact segments", f"{exact / len(segments):.1%} ({exact} of {len(segments)})"])
    return table(rows)


def memory(options: argparse.Namespace, folder: Path) -> str:
    corpus, rng = [*open_corpus(options.data)], random.Random(options.seed)
    rows = [["hours", "words", "peak MB", "hours kept", "matching s", "decoding s"]]
    for hours in (1, 10):
        audio, output = folder / "long.w64", folder / "long.jsonl"
        spoken = [x for _, x in join(repeatfunc(rng.choice, None, corpus), hours, audio)]
        text, _ = spoil(spoken, [x.text for x in rng.choices(corpus, k=len(spoken))], options.seed)
        audio.with_suffix(".txt").write_text(text, "utf-8")
        [done], peak = peak_of(
            "segment", options.model, audio, "-o", output, "--json", *options.keys
        )
        times = (f"{done[key]:.1f}" for key in ("matching_seconds", "decoding_seconds"))
        kept = f"{done['hours_kept']:.2f}"
        rows.append([str(hours), f"{done['words']:,}", f"{peak:.0f}", kept, *times])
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
    parser.add_argument("--folder", type=Path, help="in which to keep the hour and its segments")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.folder or Path(scratch)).mkdir(exist_ok=True)
        print((memory if options.memory else accuracy)(options, folder))


if __name__ == "__main__":
    main()
