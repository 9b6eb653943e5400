"""Write a corpus as lhotse Shar: tar shards of FLAC, each beside its cuts."""

import io
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
from lhotse import AudioSource, MonoCut, Recording, SupervisionSegment
from lhotse.shar import SharWriter
from tqdm import tqdm

from asrkit.data.audio.downmix import describe_differing
from asrkit.data.audio.loading import load_audio, native_rate
from asrkit.data.corpus import Corpus
from asrkit.data.readers.fields import lhotse_fields
from asrkit.data.records import Problem, RowError, Utterance

log = logging.getLogger(__name__)

HIGHEST_ANY_RATE = 65_535  # above it FLAC takes only tens of hertz


def write_shar(corpus: Corpus, folder: Path, shard_size: int) -> Iterator[Problem]:
    """Write the utterances in order, and yield the reason for each that is left out."""
    differing: set[str] = set()
    with SharWriter(folder, {"recording": "flac"}, shard_size) as writer:
        for row in tqdm(range(len(corpus)), unit=" rows", delay=2, leave=False, disable=None):
            try:
                writer.write(_cut(corpus[row], f"{row:09d}", differing))
            except RowError as error:
                yield corpus[row].problem(str(error))
    if differing:
        log.warning(describe_differing(differing))


def _cut(utterance: Utterance, name: str, differing: set[str]) -> MonoCut:
    """`name` names the tar member, since the corpus's own id may not be a valid file name."""
    rate = native_rate(utterance)
    if rate > HIGHEST_ANY_RATE and (rate % 10 or rate > 10 * HIGHEST_ANY_RATE):
        rate = 48_000
    samples = load_audio(utterance, rate, differing=differing)
    if not len(samples):
        raise RowError("the audio is empty. Remove the row.")
    wave, duration = io.BytesIO(), len(samples) / rate
    # Decoders of lossy formats overshoot full scale, which FLAC's integers would clip.
    soundfile.write(wave, samples / max(1, np.abs(samples).max()), rate, "FLOAT", format="WAV")
    source = AudioSource("memory", [0], wave.getvalue())
    is_whole = utterance.to_end and not (utterance.offset or utterance.channels)
    own_id = utterance.id if is_whole else utterance.unique_id
    labels = {"text": utterance.text, "speaker": utterance.speaker}
    custom = lhotse_fields({"custom": utterance.fields})
    labels["language"] = custom.pop("language", None)
    supervision = SupervisionSegment(own_id, name, 0.0, duration, custom=custom or None, **labels)
    recording = Recording(name, [source], rate, len(samples), duration)
    return MonoCut(name, 0.0, duration, 0, [supervision], recording=recording)
