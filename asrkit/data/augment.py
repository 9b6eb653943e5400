"""Speed perturbation, concatenation, RIRs, noise and gain, drawn from seed, epoch and row."""

import functools
import logging
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np

from asrkit.data.audio.loading import load_audio
from asrkit.data.corpus import Corpus
from asrkit.data.index import open_input
from asrkit.data.records import RowError, Utterance
from asrkit.errors import UserError
from asrkit.settings import Fraction, Range

log = logging.getLogger(__name__)

Speeds = Annotated[
    list[float],
    Range(
        "a list of speeds from 0.5 to 2, such as [0.9,1.0,1.1]",
        lambda speeds: bool(speeds) and all(0.5 <= speed <= 2 for speed in speeds),
    ),
]
Decibels = Annotated[
    list[float],
    Range(
        "the lowest and the highest decibels, within 100 of 0, such as [5,20]",
        lambda ends: len(ends) == 2 and -100 <= ends[0] <= ends[1] <= 100,
    ),
]
SPEED_STREAM, EFFECT_STREAM, JOIN_STREAM = 1, 2, 3  # keep these draws apart from the batch plan's
ALONE = -1
MAX_RIR_SECONDS = 2.0  # seconds
NEEDS = {"noise_share": "noise", "noise_snr_db": "noise", "reverb_share": "reverb"}


@dataclass(kw_only=True)
class Augmentation:
    """`configs/run.yaml` says what each key means."""

    seed: int
    read_keys: dict[str, Any] = field(default_factory=dict)  # of `open_input`
    speeds: Speeds = field(default_factory=lambda: [1.0])
    gain_db: Decibels = field(default_factory=lambda: [0, 0])
    noise: str | None = None
    noise_share: Fraction = 0.5
    noise_snr_db: Decibels = field(default_factory=lambda: [5, 20])
    reverb: str | None = None
    reverb_share: Fraction = 0.3
    join_share: Fraction = 0.0

    def __post_init__(self) -> None:
        self.noises, self.rirs = (self._open(path) for path in (self.noise, self.reverb))

    def refuse_idle_keys(self) -> None:
        default = Augmentation(seed=0)
        for key, needed in NEEDS.items():
            if getattr(self, key) != getattr(default, key) and getattr(self, needed) is None:
                raise UserError(f"data.augment.{key} has no effect without data.augment.{needed}.")

    def draw_speeds(self, epoch: int, rows: int) -> np.ndarray:
        """Each row's speed factor. All are drawn at once, since the plan needs their durations."""
        return np.random.default_rng([self.seed, epoch, SPEED_STREAM]).choice(self.speeds, rows)

    def draw_partners(
        self, epoch: int, durations: np.ndarray, usable: list[np.ndarray], longest: float
    ) -> np.ndarray:
        """For each row, the row of its own group that is to follow it, or ALONE."""
        if not self.join_share:
            return np.broadcast_to(ALONE, len(durations))
        random = np.random.default_rng([self.seed, epoch, JOIN_STREAM])
        partners = np.full(len(durations), ALONE)
        for rows in usable:
            others = random.choice(rows, len(rows))
            fits = durations[rows] + durations[others] <= longest
            joins = fits & (random.random(len(rows)) < self.join_share)
            partners[rows[joins]] = others[joins]
        return partners

    def apply(self, samples: np.ndarray, rate: int, epoch: int, row: int) -> np.ndarray:
        """Reverberation, noise and gain, none of which changes the length."""
        if not len(samples) or not (self.rirs or self.noises or any(self.gain_db)):
            return samples
        random = np.random.default_rng([self.seed, epoch, EFFECT_STREAM, row])
        if self.rirs and random.random() < self.reverb_share:
            room = self.rirs[random.integers(len(self.rirs))]
            # Averaging a microphone array's responses would make a room that does not exist.
            room = room._replace(channels=room.channels or (0,))
            samples = reverberate(samples, _load_part(room, 0, MAX_RIR_SECONDS, rate))
        if self.noises and random.random() < self.noise_share:
            noise, seconds = self.noises[random.integers(len(self.noises))], len(samples) / rate
            start = random.uniform(0, max(0, noise.duration - seconds))
            looped = np.resize(_load_part(noise, start, seconds, rate), len(samples))
            samples = samples + _at_level(looped, samples, -_between(self.noise_snr_db, random))
        return (samples * 10 ** (_between(self.gain_db, random) / 20)).astype(np.float32)

    def _open(self, path: str | None) -> Corpus | None:
        if path is None:
            return None
        corpus = open_input(path, **self.read_keys)
        if corpus.durations.min() == 0:  # as for an unreadable file, which loading will explain
            empty = corpus[corpus.durations.argmin()]
            try:
                load_audio(empty, 16000)
            except RowError as error:
                raise UserError(f"{empty.origin}: {error}") from error
            raise UserError(f"{empty.origin}: the audio is empty. Remove it.")
        return corpus


def reverberate(samples: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Convolve with a room impulse response (RIR), keeping the level and the alignment."""
    from scipy.signal import fftconvolve  # slow to import

    if not response.any():
        return samples
    delay = int(np.abs(response).argmax())
    return _at_level(fftconvolve(samples, response)[delay : delay + len(samples)], samples, 0)


def _between(ends: list[float], random: np.random.Generator) -> float:
    return random.uniform(ends[0], ends[1])


def _at_level(sound: np.ndarray, reference: np.ndarray, decibels: float) -> np.ndarray:
    own, wanted = (np.square(x, dtype=np.float64).mean() for x in (sound, reference))
    return sound * np.sqrt(wanted * 10 ** (decibels / 10) / own) if own else sound


def _load_part(source: Utterance, start: float, seconds: float, rate: int) -> np.ndarray:
    try:
        return load_audio(source.part(start, start + seconds), rate)
    except RowError as error:  # silence changes nothing, and the speech is still worth having
        _warn_once(f"Not used for augmentation: {error}")
        return np.zeros(1, np.float32)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
