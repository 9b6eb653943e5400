"""Let lhotse mix, pad and transform a cut, from samples and features that asrkit reads for it.

lhotse opens nothing itself. So commands and URLs stay in our hands, every format that we decode
works in a cut, and a file of the wrong length is an error where lhotse would pad or trim it.
"""

import base64
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
from lhotse import AudioSource, Features, Recording
from lhotse.augmentation import Tempo
from lhotse.cut import MixedCut
from lhotse.cut.set import deserialize_cut

from asrkit.data.audio.loading import select_channels
from asrkit.data.audio.recording import open_encoded, open_recording
from asrkit.data.audio.truncation import DURATION_TOLERANCE
from asrkit.data.records import RowError, Utterance
from asrkit.data.stored_features import load_features, storage_of
from asrkit.errors import UserError, first_line


def cut_as_wav(written: str) -> bytes:
    """The samples of `Utterance.cut`, as floats, so that none is clipped."""
    with _faults(), _one_thread():
        cut = _prepared(deserialize_cut(json.loads(written)))
        samples, wav = cut.load_audio(), io.BytesIO()
        soundfile.write(wav, samples.T, cut.sampling_rate, "FLOAT", format="WAV")
    return wav.getvalue()


def cut_features(written: str) -> np.ndarray:
    with _faults():
        return _prepared(deserialize_cut(json.loads(written))).load_features()


@dataclass
class _Source(AudioSource):
    rate: int = 0  # as its recording declares them, before its transforms
    seconds: float = 0.0

    def load_audio(
        self, offset: float = 0.0, duration: float | None = None, **_: Any
    ) -> np.ndarray:
        """With no `duration`, lhotse expects as much as the whole recording has."""
        end = offset + (self.seconds if duration is None else duration)
        with self._open() as file:
            rate, excess = file.samplerate, file.frames / file.samplerate - end
            if excess < -DURATION_TOLERANCE or (duration is None and excess > DURATION_TOLERANCE):
                raise RowError(
                    f"the cut ends at {end:g} s, but {file.name} lasts {end + excess:g} s. "
                    "Correct its times, or the file if that is incomplete."
                )
            stop = (
                file.frames if duration is None else round(offset * rate) + round(duration * rate)
            )
            stop = min(stop, file.frames)
            samples = file.read(min(round(offset * rate), stop), stop)
        samples = select_channels(samples, tuple(range(len(self.channels))), file.name)
        if rate != self.rate:  # as for Opus, which has no rate of its own
            samples = soxr.resample(samples, rate, self.rate, quality="HQ")
        return np.ascontiguousarray(samples.T)

    def _open(self) -> AbstractContextManager[Any]:
        if self.type == "memory":
            content = io.BytesIO(base64.b64decode(self.source))
            return open_encoded("the audio in the manifest", content)
        return open_recording(Utterance("", self.source, "", 0, is_command=self.type == "command"))


class _Features(Features):
    def load(self, start: float, duration: float, **_: Any) -> np.ndarray:
        audio, is_command = storage_of(written := self.to_dict())
        part = Utterance("", audio, "", 0, offset=start, duration=duration, is_command=is_command)
        return load_features(part._replace(features=json.dumps(written)))


class _Atempo(Tempo):
    def __call__(self, samples: np.ndarray, sampling_rate: int) -> np.ndarray:
        from asrkit.data.audio.ffmpeg.tempo import change_tempo  # PyAV is slow to import

        return np.ascontiguousarray(change_tempo(samples, sampling_rate, self.factor))


def _prepared(item: Any) -> Any:
    """The cut or recording, with our readers in the place of lhotse's all through it."""
    parts = vars(item)  # a mixed cut answers for its tracks' attributes too
    for track in item.tracks if isinstance(item, MixedCut) else ():
        _prepared(track.cut)
    if parts.get("recording"):
        _prepared(item.recording)
    if parts.get("features"):
        item.features = _Features(**vars(item.features))
    transforms = parts.get("transforms") or []
    for number, transform in enumerate(transforms):
        if isinstance(transform, Tempo):
            transforms[number] = _Atempo(transform.factor)
        elif getattr(transform, "rir", None) is not None:
            _prepared(transform.rir)
        elif generator := getattr(transform, "rir_generator", None):
            transform.rir_generator = partial(_seeded_rir, generator)
    if isinstance(item, Recording):
        rate, seconds = item.sampling_rate, item.duration
        for transform in reversed(transforms):
            seconds = transform.reverse_timestamps(0.0, seconds, item.sampling_rate)[1]
            rate = getattr(transform, "source_sampling_rate", rate)
        item.sources = [_Source(**vars(x), rate=rate, seconds=seconds) for x in item.sources]
    return item


def _seeded_rir(generator: Any, nsource: int) -> np.ndarray:
    """The same every time. lhotse's seeds leave out a draw from torch's generator."""
    seeds = {key: getattr(generator, key) or 0 for key in ("room_seed", "source_seed")}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(repr(seeds).encode()))
        return replace(generator, **seeds)(nsource)


@contextmanager
def _one_thread() -> Iterator[None]:
    """As in a loader's worker. Reverberation's samples differ with the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # lhotse asserts
        first: BaseException = error
        # lhotse raises each error again with the whole cut in it, and so its URLs' credentials.
        while "[extra info]" in str(first) and first.__context__:
            first = first.__context__
        if isinstance(first, RowError | UserError):
            raise first from None
        cause = f"lhotse cannot load the cut ({first_line(first):.200})"
        raise RowError(f"{cause}. Fix or remove it.") from None
