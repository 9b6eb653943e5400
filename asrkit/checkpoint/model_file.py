"""asrkit's `ModelFormat`: weights, tokenizer, config and a version in one safetensors file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor

from asrkit import __version__
from asrkit.checkpoint.build import VERSION_2_ARGUMENTS, model_with_weights, with_defaults
from asrkit.checkpoint.hub import Repository
from asrkit.checkpoint.tensor_file import read_metadata, read_tensors, write_tensors
from asrkit.errors import UserError, first_line
from asrkit.files import atomic_write
from asrkit.heads import HEADS
from asrkit.memory import is_out_of_memory
from asrkit.nn.lora import adapters, base_weights, merged
from asrkit.nn.model import SpeechModel
from asrkit.settings import CountOrZero, Fraction, NonNegative, check_value, construct
from asrkit.text.prompts.prompter import Prompter, prompt_format
from asrkit.text.tokenizer import DEFAULT_KIND, Tokenizer, load_tokenizer

FORMAT_VERSION = 2  # the newest; a file has the oldest that can hold its model
BEST_MODEL, LAST_MODEL = "best.safetensors", "last.safetensors"  # in a run folder
# One metadata entry, because safetensors orders several at random and equal models must give
# equal files.
HEADER_KEY = "asrkit"
TOKENIZER_KEY = "tokenizer"
DAMAGE = KeyError, ValueError, TypeError, AttributeError, RuntimeError, EOFError, SafetensorError


@dataclass(frozen=True)
class BaseModel:
    """The published model that a model is, or was fine-tuned from."""

    name: str
    license: str | None = None  # as a model card names it, such as cc-by-4.0


@dataclass(frozen=True)
class ModelBundle:
    """A model with all that it takes to use it, and to build it again."""

    model: SpeechModel
    tokenizer: Tokenizer
    config: dict[str, Any]
    longest_training_utterance: float | None = None  # seconds, if it is known
    trained_with: Sequence[str] = ()  # of an imported model: options that asrkit does not take over
    step: int | None = None  # of the run that saved it
    base: BaseModel | None = None
    path: Path | None = None  # from which it was read; never stored
    interpolation: float | None = None  # the weight of `step`'s model, if mixed with its base
    default_head: str | None = None  # one that has validated better than the model's first
    new_tokens: Sequence[int] = ()  # that a fine-tuning run has added; only last.ckpt stores them

    def prompter(self, given: Mapping[str, str] | None = None) -> Prompter:
        """`given` has the fields for rows that lack them, which the model must take."""
        return Prompter(prompt_format(self.config.get("prompt"), self.tokenizer), given or {})

    @property
    def format_version(self) -> int:
        if self.config.get("prompt") or self.tokenizer.kind != DEFAULT_KIND:
            return 2
        if VERSION_2_ARGUMENTS & self.config["encoder"].keys():
            return 2
        return max(HEADS[name].format_version for name in self.model.heads)

    def pack(self) -> tuple[str, dict[str, Tensor]]:
        """The JSON header and the tensors that a model file, or a run's checkpoint, stores.

        Nothing is copied. A LoRA layer's weight is its base, without the adapter.
        """
        header = {
            "format_version": self.format_version,
            "asrkit_version": __version__,
            "model": with_defaults(self.config),
            "longest_training_utterance": self.longest_training_utterance,
            "step": self.step,
            "base": self.base and asdict(self.base),
            "interpolation": self.interpolation,
        }
        if self.tokenizer.kind != DEFAULT_KIND:
            header["tokenizer"] = self.tokenizer.kind
        if self.default_head:
            header["default_head"] = self.default_head
        tokenizer = torch.frombuffer(bytearray(self.tokenizer.serialized), dtype=torch.uint8)
        return json.dumps(header), {**base_weights(self.model), TOKENIZER_KEY: tokenizer}

    @classmethod
    def unpack(
        cls, header_json: str, tensors: Mapping[str, Tensor], path: Path, *, trust_code: bool
    ) -> Self:
        """The reverse of `pack`, for content that may be anyone's. Call it inside `reading`."""
        header = json.loads(header_json)
        check_version(header["format_version"], FORMAT_VERSION)
        refuse_expanded_tensors(weights := dict(tensors))
        serialized = weights.pop(TOKENIZER_KEY).numpy().tobytes()
        tokenizer = load_tokenizer(header.get("tokenizer", DEFAULT_KIND), serialized)
        model = model_with_weights(header["model"], len(tokenizer), weights, trust_code=trust_code)
        prompt_format(header["model"].get("prompt"), tokenizer)  # refuses a damaged section
        longest = header["longest_training_utterance"]
        check_value("longest_training_utterance", longest, NonNegative | None)
        check_value("step", step := header.get("step"), CountOrZero | None)
        check_value("interpolation", weight := header.get("interpolation"), Fraction | None)
        base = construct(BaseModel, header["base"], "base") if header.get("base") else None
        if (head := header.get("default_head")) not in (None, *model.heads):
            raise ValueError(f"it has no {head} head, which it names as its default")
        facts = longest, (), step, base, path, weight, head
        return cls(model.eval(), tokenizer, header["model"], *facts)


def longest_of(*utterances: float | None) -> float | None:
    """The longest of these durations, or None if any is unknown and so might be longer."""
    known = [seconds for seconds in utterances if seconds]
    return max(known) if len(known) == len(utterances) else None


def write_model_file(bundle: ModelBundle, path: Path) -> None:
    """The file holds a plain model. LoRA's adapters are merged into it one at a time."""
    header, tensors = bundle.pack()
    by_weight = {f"{name}.weight": adapter for name, adapter in adapters(bundle.model).items()}

    def plain(name: str) -> Tensor:
        return merged(tensors[name], **by_weight[name]) if name in by_weight else tensors[name]

    with atomic_write(path) as file:
        write_tensors(file, tensors, {HEADER_KEY: header}, plain)


def stored_step(path: Path) -> int | None:
    """The step in a model file's header. None if it has none, or is no such file."""
    try:
        return json.loads(read_metadata(path)[HEADER_KEY]).get("step")
    except (OSError, SafetensorError, KeyError, ValueError):
        return None


def recognizes(path: Path) -> bool:
    """Claim any file that the other formats leave, so that `load` says what is wrong with it."""
    return not path.is_dir()


def fetch(repository: Repository) -> Path | None:
    for name in (BEST_MODEL, "model.safetensors", LAST_MODEL):
        # Other libraries use one of these names, and a cache may lack the rest of their files.
        with suppress(SafetensorError):
            path = repository.fetch(name) if name in repository.files else None
            if path and HEADER_KEY in read_metadata(path):
                return path
    return None


def load(path: Path, *, trust_code: bool) -> ModelBundle:
    with reading(path):
        if (header := read_metadata(path).get(HEADER_KEY)) is None:
            raise UserError(
                "this safetensors file was not written by asrkit. Give a model that `asrkit train` "
                "made, such as RUN_DIR/best.safetensors, or a Transformers model's whole folder."
            )
        return ModelBundle.unpack(header, read_tensors(path), path, trust_code=trust_code)


def refuse_expanded_tensors(tensors: Mapping[str, Tensor]) -> None:
    """A pickled view can claim any size, which a copy would then take."""
    storages = [tensor.untyped_storage() for tensor in tensors.values()]
    stored = {storage.data_ptr(): storage.nbytes() for storage in storages}
    if sum(x.nbytes for x in tensors.values()) > 2 * sum(stored.values()):
        raise ValueError("its tensors claim more numbers than it holds")


def check_version(version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version is {version!r}")
    if version > newest:
        raise UserError(
            f"it has format version {version}, and asrkit {__version__} reads up to {newest}. "
            "Upgrade asrkit."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Raise whatever a damaged file causes as a `UserError` that names the file."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except DAMAGE as error:
        if is_out_of_memory(error):
            raise
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(
            f"{path}: the file is truncated, damaged or not asrkit's ({cause}). "
            "Copy it again from where it was made, or give another model."
        ) from error
