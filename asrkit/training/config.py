"""The training config as typed values. `configs/` says what each key means."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pytorch_lightning.utilities.exceptions import MisconfigurationException

from asrkit.data.options import ReadKeys
from asrkit.distributed.device import Accelerator, Precision
from asrkit.distributed.environment import Devices, Nodes
from asrkit.errors import UserError, first_line
from asrkit.evaluation.scoring import ScoringConfig
from asrkit.heads import HeadName
from asrkit.limits import LONGEST_UTTERANCE_SECONDS
from asrkit.settings import (
    TARGET,
    BelowOne,
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    Range,
    check_section,
    check_value,
    construct,
    flatten,
    import_target,
)
from asrkit.text.normalization import Name
from asrkit.text.prompts.fields import PromptKeys
from asrkit.text.sentencepiece import Kind
from asrkit.training.speed.paths import SpeedConfig

Seed = Annotated[int, Range("a whole number from 0 to 2^32 - 1", lambda n: 0 <= n < 2**32)]
Limit = Annotated[
    int, Range("a whole number, 0 or more", lambda n: n >= -1)
]  # -1: Lightning's none
Portion = Annotated[float, Range("a fraction above 0, up to 1.0", lambda x: 0 < x <= 1)]
Weight = Annotated[float, Range("a number above 0 and below 1", lambda x: 0 < x < 1)]
Utterable = Annotated[
    float,
    Range(
        f"seconds above 0, up to {LONGEST_UTTERANCE_SECONDS:g}",
        lambda seconds: 0 < seconds <= LONGEST_UTTERANCE_SECONDS,
    ),
]
Piece = Annotated[str, Range("text without spaces", lambda text: text.split() == [text])]
ProfilerName = Literal["simple", "advanced", "pytorch"]
Duration = Annotated[
    str, Range("a time as DD:HH:MM:SS", lambda text: bool(re.fullmatch(r"\d+(:\d+){3}", text)))
]


@dataclass(frozen=True)
class DataConfig(ReadKeys):
    train: str | list[str]
    val: str | list[str]
    weights: list[NonNegative] | None
    temperature: Positive
    keep_empty_text: bool
    normalize: Name | list[Name]
    batch_duration: Positive | Literal["auto"]
    batch_tokens: Count | None
    buckets: Count
    min_duration: NonNegative
    max_duration: Utterable
    max_unreadable_share: Fraction
    num_workers: CountOrZero
    augment: dict[str, Any]  # `Augmentation` checks it

    def __post_init__(self) -> None:
        if not self.train:
            raise ValueError("train must name at least one corpus")
        count = len(as_list(self.train))
        if self.weights is not None and (len(self.weights) != count or not any(self.weights)):
            raise ValueError(f"weights needs {count} numbers, one for each of train, not all zero")
        if self.temperature != 1 and (self.weights is not None or count == 1):
            raise ValueError("temperature has no effect beside weights, or on one corpus")


def as_list(paths: str | list[str]) -> list[str]:
    return [paths] if isinstance(paths, str) else paths


def count_first(batches: int, limit: float | None) -> int:
    """A limit is a count or a fraction, as in Lightning, but a fraction is never no batch."""
    if limit is None:
        return batches
    return max(1, int(limit * batches)) if isinstance(limit, float) else limit


def sections_in(value: Any, key: str) -> list[tuple[str, dict[str, Any]]]:
    """With their keys: one section that has a `_target_`, or several in a list or by name."""
    if isinstance(value, dict) and TARGET in value:
        return [(key, value)]
    if value and not isinstance(value, dict | list):
        raise UserError(f"{key} cannot be {value!r}. Write {key}='[{{{TARGET}:CLASS,KEY:VALUE}}]'.")
    parts = value.items() if isinstance(value, dict) else enumerate(value or [])
    return [found for name, part in parts for found in sections_in(part, f"{key}.{name}")]


def instantiate(section: Any, key: str, kind: type) -> Any:
    """Call a section's `_target_` with its other keys, which may have a `_target_` in turn."""
    if not (isinstance(section, dict) and TARGET in section):
        raise UserError(f"{key} cannot be {section!r}. Name a class in {key}.{TARGET}.")
    options = {
        name: instantiate(x, f"{key}.{name}", object) if isinstance(x, dict) and TARGET in x else x
        for name, x in section.items()
        if name != TARGET
    }
    try:
        built = construct(import_target(section[TARGET], key), options, key)
    except MisconfigurationException as error:
        raise UserError(f"{key}: {first_line(error)}.") from error
    if not isinstance(built, kind):
        raise UserError(
            f"{key}: {section[TARGET]} is not a pytorch_lightning {kind.__name__}. Name one, and "
            "take it from pytorch_lightning, not from lightning."
        )
    return built


@dataclass(frozen=True)
class TokenizerConfig:
    path: str | None
    kind: Kind
    size: Annotated[int, Range("a whole number from 1 to 100000", lambda n: 1 <= n <= 100_000)]
    pieces: list[Piece]
    max_unknown_share: Fraction
    aggregate: bool = False
    lexicon: str | None = None
    silence: Piece | None = "auto"

    def __post_init__(self) -> None:
        if self.lexicon is None and self.silence != "auto":
            raise ValueError("silence has no effect without tokenizer.lexicon. Leave it out")
        if self.lexicon is not None and (self.path or self.aggregate):
            other = "path" if self.path else "aggregate"
            raise ValueError(f"{other} has no effect beside tokenizer.lexicon. Leave one out")


@dataclass(frozen=True)
class CheckpointConfig:
    every_n_steps: Count | None
    keep_best: CountOrZero
    accept_changed_data: bool


@dataclass(frozen=True)
class MonitorConfig:
    stall_seconds: Positive | None
    max_bad_steps: CountOrZero
    train_wer_every_n_steps: Count | None


@dataclass(frozen=True)
class EmaConfig:
    decay: BelowOne | None


@dataclass(frozen=True)
class TrainerConfig:
    """Lightning's own names, with Lightning's meanings."""

    accelerator: Accelerator
    devices: Devices
    num_nodes: Nodes
    sync_batchnorm: bool
    precision: Precision
    tf32: bool
    max_epochs: Limit | None
    max_steps: Limit | None
    max_time: Duration | None
    accumulate_grad_batches: Count
    gradient_clip_val: NonNegative | None
    gradient_clip_algorithm: Literal["norm", "value"]
    check_val_every_n_epoch: Count | None
    val_check_interval: Count | Portion | None
    limit_train_batches: Count | Portion | None
    limit_val_batches: CountOrZero | Portion | None
    num_sanity_val_steps: CountOrZero
    log_every_n_steps: Count
    enable_progress_bar: bool
    deterministic: bool | Literal["warn"] | None
    benchmark: bool | None
    detect_anomaly: bool
    fast_dev_run: bool | CountOrZero
    overfit_batches: CountOrZero | Fraction
    # The classes that the profiler, callbacks and logger name check their keys.
    profiler: Any
    callbacks: Any
    logger: Any

    def __post_init__(self) -> None:
        if not isinstance(self.profiler, dict):
            check_value("trainer.profiler", self.profiler, ProfilerName | None)
        if self.overfit_batches and (self.limit_train_batches or self.limit_val_batches):
            raise ValueError("overfit_batches limits the batches itself. Leave limit_*_batches out")
        if self.sync_batchnorm:
            raise ValueError(
                "sync_batchnorm is not offered, since torch's would count padded frames. Leave it "
                "out, or set model.encoder.convolution_norm=layer, which needs no statistics"
            )
        if self.epoch_limit is None and self.step_limit is None and self.max_time is None:
            raise ValueError(
                "the schedule needs the run's length. Set max_epochs, max_steps or max_time"
            )
        if isinstance(self.val_check_interval, int) and self.check_val_every_n_epoch not in (
            1,
            None,
        ):
            raise ValueError(
                "check_val_every_n_epoch has no effect while val_check_interval counts batches. "
                "Set that to null"
            )

    def for_fast_dev_run(self) -> Self:
        """The limits that Lightning sets for it, so that the schedule and the loaders agree."""
        batches = int(self.fast_dev_run)
        return replace(
            self,
            max_epochs=1,
            max_steps=None,
            limit_train_batches=batches,
            limit_val_batches=batches,
            overfit_batches=0,
            val_check_interval=None,
            check_val_every_n_epoch=1,
        )

    @property
    def train_batch_limit(self) -> float | None:
        return self.overfit_batches or self.limit_train_batches

    @property
    def val_batch_limit(self) -> float | None:
        return self.overfit_batches or self.limit_val_batches

    @property
    def epoch_limit(self) -> int | None:
        return None if self.max_epochs == -1 else self.max_epochs

    @property
    def step_limit(self) -> int | None:
        return None if self.max_steps == -1 else self.max_steps

    @property
    def time_budget(self) -> int | None:
        """`max_time` in seconds, if it is the only length. Beside another, it limits a command."""
        if self.max_time is None or (self.epoch_limit, self.step_limit) != (None, None):
            return None
        days, hours, minutes, seconds = map(int, self.max_time.split(":"))
        return ((24 * days + hours) * 60 + minutes) * 60 + seconds


@dataclass(frozen=True)
class FinetuneConfig:
    model: str
    trust_code: bool
    max_unknown_share: Fraction
    new_pieces: Annotated[int, Range("a whole number up to 10000", lambda n: 0 <= n <= 10_000)]
    add_head: HeadName | None
    reset: str | list[str]
    freeze: str | list[str]
    unfreeze_at_step: Count | None
    encoder_lr_factor: Positive
    lora_rank: Count | None
    lora_alpha: Positive | None
    lora_layers: str | list[str]
    interpolate: list[Weight] | Literal["auto"] = "auto"
    # A stored config may lack these keys, and then means these values.
    freeze_batch_norm: bool = False
    token_lr: Positive | None = None

    def __post_init__(self) -> None:
        if self.unfreeze_at_step and not self.freeze:
            raise ValueError("unfreeze_at_step has no effect without finetune.freeze")
        if not self.lora_rank and (self.lora_alpha or self.lora_layers != ["encoder.blocks"]):
            raise ValueError("lora_alpha and lora_layers have no effect without finetune.lora_rank")


Vocabulary = Literal["keep", "extend", "replace"]


@dataclass(frozen=True)
class RunConfig:
    run_dir: str
    seed: int
    data: DataConfig
    tokenizer: TokenizerConfig
    scoring: ScoringConfig
    checkpoint: CheckpointConfig
    monitor: MonitorConfig
    speed: SpeedConfig
    ema: EmaConfig
    trainer: TrainerConfig
    # The model, the heads, the optimiser and the schedule check their own sections.
    model: dict[str, Any]
    loss: dict[str, Any]
    optim: dict[str, Any]
    schedule: dict[str, Any]
    decoding: PromptKeys = field(default_factory=PromptKeys)
    logger: Any = None  # the group `logger`
    # Only `asrkit finetune` has `finetune` and `vocabulary`.
    finetune: FinetuneConfig | None = None
    vocabulary: Vocabulary | None = None

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        check_section(cls, config, "")
        check_value("seed", config["seed"], Seed)
        if not config["run_dir"]:
            raise UserError("run_dir is empty. Set it to the folder in which the run is to live.")
        config = with_checkpointing_settled(config)
        sections: dict[str, Any] = {
            name: construct(kind, config[name], name) for name, kind in SECTIONS.items()
        }
        if sections["trainer"].fast_dev_run:
            sections["trainer"] = sections["trainer"].for_fast_dev_run()
        if "finetune" in config:
            check_value("vocabulary", config.get("vocabulary"), Vocabulary)
            sections["finetune"] = construct(FinetuneConfig, config["finetune"], "finetune")
            if sections["finetune"].token_lr and config["vocabulary"] == "keep":
                raise UserError(
                    "finetune.token_lr has no effect with vocabulary=keep. Leave it out."
                )
        elif "vocabulary" in config:
            raise UserError("vocabulary is a key of `asrkit finetune`. Here, see tokenizer.*.")
        return cls(**{**config, **sections})

    @property
    def interpolation_weights(self) -> list[float]:
        """One validation set cannot show forgetting, so `auto` then tries none."""
        if self.finetune is None:
            return []
        if self.finetune.interpolate == "auto":
            return [0.75, 0.5, 0.25] if len(as_list(self.data.val)) > 1 else []
        return sorted(set(self.finetune.interpolate), reverse=True)

    @property
    def only_adjusts_weights(self) -> bool:
        """Whether it fine-tunes without LoRA, and with no new piece, head or random part."""
        if self.finetune is None or self.vocabulary != "keep":
            return False
        return not (self.finetune.lora_rank or self.finetune.add_head or self.finetune.reset)


def with_checkpointing_settled(config: dict[str, Any]) -> dict[str, Any]:
    """`auto` is true with LoRA, where activations would be most of what a step holds."""
    keys = flatten(config)
    if keys.get("speed.activation_checkpointing") != "auto":
        return config
    has_lora = bool(keys.get("finetune.lora_rank"))
    return config | {"speed": config["speed"] | {"activation_checkpointing": has_lora}}


SECTIONS = {
    "data": DataConfig,
    "tokenizer": TokenizerConfig,
    "decoding": PromptKeys,
    "scoring": ScoringConfig,
    "checkpoint": CheckpointConfig,
    "monitor": MonitorConfig,
    "speed": SpeedConfig,
    "ema": EmaConfig,
    "trainer": TrainerConfig,
}
