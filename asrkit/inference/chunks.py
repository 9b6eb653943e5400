"""Long audio's chunks: their joined transcript, what lies between them, and their halves."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from asrkit.data.audio.levels import levels_of
from asrkit.data.audio.vad import find_chunks
from asrkit.data.records import Utterance
from asrkit.data.sampling.plan import plan_in_length_order
from asrkit.errors import UserError
from asrkit.inference.stored_features import overlapping_spans
from asrkit.inference.transcript import Outcome, Transcript
from asrkit.inference.words import join_texts
from asrkit.types import Padded, Prompt

log = logging.getLogger(__name__)

Join = Callable[[str, Sequence[tuple[float, Transcript]], float], Transcript]  # as Transcript.join
Decode = Callable[[Padded, Sequence[str], Sequence[Prompt]], list[Transcript]]
# The seconds above which `Halving` tries a faulty chunk and, for a model that does not name its
# longest training utterance, any chunk and any whole utterance.
FAULTY_CHUNK, ANY_CHUNK, ANY_UTTERANCE = 2.0, 4.0, 10.0
LONGEST_HALF = 2 / 3  # of the whole, which leaves the VAD a third in which to find a pause
# The ratio of two texts' lengths up to which neither has dropped speech. A whole utterance gets
# the benefit of the doubt, so that its text is that of validation and of NeMo.
SAME_CHUNK, SAME_UTTERANCE = 1.1, 1.2


def report_left_out(outcomes: list[Outcome], seconds: float) -> None:
    cut = [x for x in outcomes if isinstance(x, Transcript) and x.left_out]
    if cut:
        most, total = max(cut, key=lambda x: x.left_out), sum(x.left_out for x in cut)
        where = f"of which {most.left_out:,.1f} s are " if len(cut) > 1 else ""
        log.info(
            f"The VAD left out {total:,.1f} s of {seconds:,.1f} s as silence, {where}in {most.id}."
        )


def cut_clip(
    clip: np.ndarray, rate: int, window: float, is_audio: bool
) -> list[tuple[float, np.ndarray]]:
    """The chunks of long audio or stored features in memory, each with its start time."""
    if is_audio:
        spans = find_chunks(levels_of(clip, rate), window)
    else:
        spans = overlapping_spans(len(clip) / rate, window)
    return [(start, clip[round(start * rate) : round(end * rate)]) for start, end in spans]


def joined(
    utterance: Utterance, chunks: list[Utterance], outcomes: Iterator[Outcome], join: Join
) -> Outcome:
    """Join the next of `outcomes`, one for each chunk. A chunk that failed fails the utterance."""
    own = [(chunk.offset - utterance.offset, next(outcomes)) for chunk in chunks]
    good = [(start, outcome) for start, outcome in own if isinstance(outcome, Transcript)]
    failures = (outcome for _, outcome in own if isinstance(outcome, UserError))
    left_out = utterance.duration - sum(chunk.duration for chunk in chunks)
    return next(failures, None) or join(utterance.id, good, left_out)


class Decoded(NamedTuple):
    samples: Tensor
    prompt: Prompt | None
    transcript: Transcript
    is_chunk: bool = True  # and not a whole utterance


@dataclass
class Halving:
    """Decodes audio again in halves, for a head that fails on more than it was trained on.

    Such a head may loop, which shows as a fault. More often it ends its text early, and only the
    longer text of the halves shows that.
    """

    sample_rate: int
    batch_duration: float
    trained: float | None  # the seconds that the head is known to manage
    tells: bool  # once, that they are unknown

    def doubts(self, clip: Decoded) -> bool:
        seconds = len(clip.samples) / self.sample_rate
        if clip.is_chunk and clip.transcript.fault and seconds > FAULTY_CHUNK:
            return True
        is_compared = seconds > (self.trained or (ANY_CHUNK if clip.is_chunk else ANY_UTTERANCE))
        if is_compared and self.tells and not self.trained:
            self.tells = False
            log.info(
                "This model does not say how long its training utterances were, so long audio is "
                "also decoded in halves, to find dropped speech. If you know their longest, a "
                "decoding.window of two thirds of it is faster."
            )
        return is_compared

    def settle(self, clips: Sequence[Decoded], decode: Decode) -> list[Transcript]:
        """Each clip's transcript, or where that is wrong, the one that its halves settle on."""
        found = [clip.transcript for clip in clips]
        halves = self.halves({n: x for n, x in enumerate(clips) if self.doubts(x)}, decode)
        halves = {n: own for n, own in halves.items() if is_refuted(clips[n], [*own.values()])}
        if not halves:
            return found
        settled = iter(self.settle([x for own in halves.values() for x in own.values()], decode))
        for n, own in halves.items():
            parts = [(start / self.sample_rate, next(settled)) for start in own]
            left_out = len(clips[n].samples) - sum(len(x.samples) for x in own.values())
            whole = Transcript.join(found[n].id, parts, left_out / self.sample_rate)
            found[n] = replace(whole, fault=next((x.fault for _, x in parts if x.fault), None))
        return found

    def halves(self, clips: dict[int, Decoded], decode: Decode) -> dict[int, dict[int, Decoded]]:
        """For each key of `clips`, its decoded parts in order, by their first samples."""
        rate, parts = self.sample_rate, []
        for key, clip in clips.items():
            levels = levels_of(clip.samples.cpu().numpy(), rate)
            for span in find_chunks(levels, LONGEST_HALF * len(clip.samples) / rate):
                start, end = (round(seconds * rate) for seconds in span)
                parts.append((key, start, clip.samples[start:end]))
        durations, texts = np.array([len(x) / rate for *_, x in parts]), dict[int, Transcript]()
        for members in plan_in_length_order(durations, batch_duration=self.batch_duration):
            prompts = [prompt for n in members if (prompt := clips[parts[n][0]].prompt)]
            audio = Padded.stack([parts[n][2] for n in members])
            texts.update(zip(members, decode(audio, [""] * len(audio), prompts), strict=True))
        found: dict[int, dict[int, Decoded]] = {key: {} for key in clips}
        for n, (key, start, samples) in enumerate(parts):
            found[key][start] = Decoded(samples, clips[key].prompt, texts[n])
        return found


def is_refuted(whole: Decoded, halves: Sequence[Decoded]) -> bool:
    lengths = len(whole.transcript.text), len(join_texts([x.transcript.text for x in halves]))
    ratio = SAME_CHUNK if whole.is_chunk else SAME_UTTERANCE
    return bool(whole.transcript.fault) or max(lengths) > ratio * min(lengths)
