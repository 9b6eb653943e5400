"""The rules. `docs/defaults.md` lists them, and `docs/figures.md` has each one's effect.

A rule sees the config as the rules before it have left it, and returns None to keep the values
in `configs/`. None changes the features or the predictor's class, which exports depend on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from asrkit.config.features import SUBSAMPLING, USUAL_FRAME_SHIFT, scaled_subsampling
from asrkit.config.given import Given
from asrkit.settings import TARGET
from asrkit.training.config import TrainerConfig
from asrkit.training.defaults.speech import Speech

LEARNT_BY_HEART = 3  # hours, under which even a narrow model overfits
SMALL_CORPUS = 10  # hours
LARGE_CORPUS = 100  # hours, from which the values are those of published recipes
SYLLABARY = 300  # common characters; more are Han or Hangul, where each is a syllable
PUBLISHED = "As in published recipes for this much speech"


class Choice(NamedTuple):
    values: dict[str, Any]  # by dotted key, or by group
    reason: str


@dataclass(frozen=True)
class Run:
    """What a rule may go by."""

    speech: Speech
    keys: dict[str, Any]  # the config by dotted key; `model` and `optim` are not checked yet
    trainer: TrainerConfig
    given: Given
    on_cpu: bool

    def gives(self, *names: str) -> bool:
        """Whether the user has set any of these keys or groups."""
        return any(name in self.given.choices or self.given.sets(name) for name in names)

    def number(self, key: str, otherwise: float) -> float:
        value = self.keys.get(key)
        return value if isinstance(value, int | float) and value > 0 else otherwise

    @property
    def is_small(self) -> bool:
        return self.speech.hours < SMALL_CORPUS

    @property
    def is_large(self) -> bool:
        return self.speech.hours >= LARGE_CORPUS

    @property
    def is_narrow(self) -> bool:
        return self.number("model.encoder.dim", math.inf) <= 128

    @property
    def may_overfit(self) -> bool:
        return self.speech.hours < LEARNT_BY_HEART or not self.is_narrow

    @property
    def has_conformer(self) -> bool:
        return self.keys.get(f"model.encoder.{TARGET}") == "asrkit.nn.ConformerEncoder"

    @property
    def frame_shift(self) -> float:
        hop = self.number("model.features.hop_seconds", USUAL_FRAME_SHIFT)
        return self.number("model.features.frame_shift", hop)  # which stored features have

    @property
    def may_subsample(self) -> bool:
        return self.has_conformer and not self.gives("encoder", SUBSAMPLING)


def size(run: Run) -> Choice | None:
    sizes = "size", "model.encoder.dim", "model.encoder.layers", "model.encoder.heads"
    if run.gives(*sizes) or not run.has_conformer:
        return None
    if run.on_cpu:
        return Choice({"size": "tiny"}, "A larger model takes days on a CPU")
    for name, hours in {"tiny": SMALL_CORPUS, "small": LARGE_CORPUS, "medium": 500}.items():
        if run.speech.hours < hours:
            return Choice({"size": name}, f"Under {hours} hours of speech")
    return Choice({"size": "large"}, PUBLISHED)


def time_budget(run: Run) -> Choice | None:
    """torch's schedulers need the number of steps beforehand."""
    has_length = run.gives("trainer.max_epochs") or f"schedule.{TARGET}" in run.keys
    if run.trainer.max_time is None or has_length:
        return None
    return Choice({"trainer.max_epochs": None}, "The schedule fits trainer.max_time")


def length(run: Run) -> Choice | None:
    if run.gives("size") or run.trainer.time_budget is not None:
        return None
    epochs = round(min(max(200 / run.speech.hours, 50), 200))
    return Choice({"trainer.max_epochs": epochs}, "A smaller corpus takes more epochs")


def vocabulary(run: Run) -> Choice | None:
    speech = run.speech
    if run.gives("tokenizer.kind", "tokenizer.size", "tokenizer.path", "tokenizer.lexicon"):
        return None
    if speech.different_words <= 200 and speech.new_words < 0.01:
        reason = f"The text is a closed set of {speech.different_words} words"
        return Choice({"tokenizer.kind": "word"}, reason)
    if speech.alphabet > SYLLABARY:
        reason = f"The script has {speech.alphabet:,} common characters"
        return Choice({"tokenizer.kind": "char"}, reason)
    if run.is_large:
        pieces = 500 if speech.hours < 500 else 1024
        return Choice(under("tokenizer", kind="bpe", size=pieces), PUBLISHED)
    frame = run.frame_shift * (2 if run.may_subsample else run.number(SUBSAMPLING, math.inf))
    if frame > 0.05 or frame * speech.fast_rate > 0.9:
        return Choice({"tokenizer.kind": "bpe"}, "The encoder's frames are too few for characters")
    reason = f"Under {LARGE_CORPUS} hours, word pieces are heard too seldom to be learnt"
    return Choice({"tokenizer.kind": "char"}, reason)


def subsampling(run: Run) -> Choice | None:
    """CTC needs a frame for each token, and both heads learn sooner with frames to spare."""
    rate = run.speech.fast_rate
    spells = run.keys["tokenizer.kind"] == "char" or run.keys["tokenizer.lexicon"]
    if not run.may_subsample or (run.is_large and not spells):
        return None
    if run.speech.alphabet > SYLLABARY and rate <= 7:
        factor = 8
    else:
        factor = 2 if spells and rate > 22 else 4
    reason = f"Frames for speech of up to {rate:.0f} characters a second"
    return Choice({SUBSAMPLING: scaled_subsampling(factor, run.frame_shift)}, reason)


def batch(run: Run) -> Choice | None:
    if run.is_small or run.on_cpu:
        return Choice({"data.batch_duration": 24}, "Many small steps learn more than few large")
    is_large = run.is_large and "finetune.model" not in run.keys  # which may fill a GPU already
    return Choice({"data.batch_duration": 300}, PUBLISHED) if is_large else None


def rate(run: Run) -> Choice | None:
    if run.keys.get("optim.name") != "muon" or not run.is_narrow:
        return None
    lr, decay = (0.006, 0.2) if run.may_overfit else (0.004, 0.02)
    values = under("optim", lr=lr, weight_decay=decay) | {"schedule.warmup": 0.05}
    return Choice(values, "A narrow model takes larger steps")


def masks(run: Run) -> Choice | None:
    if run.is_small:
        # Whoever gives the masks' width wants masks.
        axes = [x for x in ("frequency", "time") if not run.gives(f"model.augment.{x}_width")]
        none = {f"model.augment.{axis}_masks": 0 for axis in axes}
        return Choice(none, "On so little speech, masks teach the model to guess")
    usual = under("model.augment", frequency_masks=2, frequency_width=27)
    usual |= under("model.augment", time_masks=10, time_width=0.05)
    return Choice(usual, PUBLISHED) if run.is_large else None


def perturbation(run: Run) -> Choice | None:
    values = under("data.augment", speeds=[0.9, 1.0, 1.1]) if run.may_overfit else {}
    values |= under("model.augment", time_stretch=0.16, frequency_warp=0.05, frequency_gain=0.2)
    return Choice(values, "Few voices and texts need variety") if run.is_small else None


def joining(run: Run) -> Choice | None:
    """Not of longer utterances, since a step's cost grows faster than their length."""
    if not run.is_small or run.speech.mean_duration > 5:
        return None
    return Choice({"data.augment.join_share": 0.3}, "Short utterances are learnt by heart")


def regularizers(run: Run) -> Choice | None:
    if not (run.is_small and run.has_conformer):
        return None
    values = under("model.encoder", dropout=0.05 if run.may_overfit else 0.0, attention_dropout=0.0)
    return Choice({"loss.intermediate_ctc": 0.3} | values, "InterCTC helps more than dropout")


def moving_average(run: Run) -> Choice | None:
    """At the end of the other schedules, the rate is so low that an EMA changes nothing."""
    if run.keys.get("schedule.name") != "noam":
        return None
    return Choice({"ema.decay": 0.995}, "This schedule ends at a high rate")


def token_rate(run: Run) -> Choice | None:
    """At the rate that suits pretrained weights, new tokens take thousands of steps to appear."""
    vocabulary = run.keys["vocabulary"]
    is_new = vocabulary == "replace" or (vocabulary == "extend" and run.speech.new_characters > 0.1)
    if not is_new or run.gives("optim.lr") or run.keys.get("optim.name") not in ("adamw", "muon"):
        return None
    return Choice({"finetune.token_lr": 0.004}, "New tokens have far to go")


def under(section: str, **values: Any) -> dict[str, Any]:
    return {f"{section}.{key}": value for key, value in values.items()}


Rules = list[Callable[[Run], Choice | None]]
TRAINING: Rules = [
    *(size, time_budget, length, vocabulary, subsampling, batch, rate),
    *(masks, perturbation, joining, regularizers, moving_average),
]
FINETUNING: Rules = [time_budget, batch, token_rate]
