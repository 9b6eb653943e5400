"""Write a corpus as lhotse Shar: tar shards of FLAC or of stored features, each beside its cuts."""

import io
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from lhotse import AudioSource, Features, MonoCut, Recording, SupervisionSegment
from lhotse.features.io import MemoryNpyReader
from lhotse.shar import SharWriter
from tqdm import tqdm

from asrkit.data.audio.downmix import describe_differing
from asrkit.data.audio.loading import load_audio, native_rate
from asrkit.data.corpus import Corpus
from asrkit.data.records import Problem, RowError, Utterance
from asrkit.data.stored_features import feature_format, load_features
from asrkit.text.prompts.fields import PROMPTING

log = logging.getLogger(__name__)

HIGHEST_ANY_RATE = 65_535  # above it FLAC takes only tens of hertz


def write_shar(corpus: Corpus, folder: Path, shard_size: int) -> Iterator[Problem]:
    """Write the utterances in order, and yield the reason for each that is left out."""
    differing: set[str] = set()
    # Not lilcom, which is lossy and is not in the base install.
    formats = {"features": "numpy"} if len(corpus) and corpus[0].features else {"recording": "flac"}
    with SharWriter(folder, formats, shard_size) as writer:
        for row in tqdm(range(len(corpus)), unit=" rows", delay=2, leave=False, disable=None):
            try:
                writer.write(_cut(corpus[row], f"{row:09d}", differing))
            except RowError as error:
                yield corpus[row].problem(str(error))
    if differing:
        log.warning(describe_differing(differing))


def _cut(utterance: Utterance, name: str, differing: set[str]) -> MonoCut:
    """`name` names the tar member, since the corpus's own id may not be a valid file name."""
    data: dict[str, Any] = {}
    if utterance.features:
        data["features"] = stored = _features(utterance)
    else:
        data["recording"] = stored = _recording(utterance, name, differing)
    is_whole = utterance.to_end and not (utterance.offset or utterance.channels)
    # A Parquet row's audio may have the same name as one in another file, and a clip may serve
    # several tasks.
    may_share = utterance.cell or not PROMPTING.isdisjoint(utterance.fields or ())
    is_unique = is_whole and (utterance.has_own_id or not may_share)
    own_id = utterance.id if is_unique else utterance.unique_id
    labels = {"text": utterance.text, "speaker": utterance.speaker}
    custom = json.loads(json.dumps(utterance.fields or {}, default=str))
    if isinstance(custom.get("language"), str):
        labels["language"] = custom.pop("language")
    times = 0.0, stored.duration
    supervision = SupervisionSegment(own_id, name, *times, custom=custom or None, **labels)
    return MonoCut(name, *times, 0, [supervision], **data)


def _features(utterance: Utterance) -> Features:
    matrix, npy = load_features(utterance), io.BytesIO()
    if not len(matrix):
        raise RowError("the row has no frames. Remove it.")
    np.save(npy, matrix)
    width, shift, kind = feature_format(utterance)
    rate = json.loads(str(utterance.features))["sampling_rate"]
    seconds = len(matrix) * round(shift * rate) / rate  # lhotse counts frames in whole samples
    storage = MemoryNpyReader.name, "", npy.getvalue()
    return Features(kind, len(matrix), width, shift, rate, 0.0, seconds, *storage)


def _recording(utterance: Utterance, name: str, differing: set[str]) -> Recording:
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
    return Recording(name, [source], rate, len(samples), duration)
