"""The extension points `Head` and `LossTerm`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from asrkit.decoding.alignment import WordAlignment
from asrkit.decoding.search import Method, Search
from asrkit.decoding.streaming import GreedyStream
from asrkit.errors import UserError
from asrkit.losses.otc.graph import StarWeights
from asrkit.nn.model import SpeechModel
from asrkit.types import Batch, Hypothesis, Padded, Prompt, Pronunciations

if TYPE_CHECKING:  # a model is built and trained without SentencePiece
    from asrkit.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Forward:
    """What the model made of a batch of B utterances.

    Attributes:
        model: The model in training.
        features: (B, frames, mels), before SpecAugment.
        encoded: The encoder's output, (B, T, dim).
        states: The encoder's (B, T, dim) after each block. An encoder without the method `states`
            gives only its output.
        outputs: By head. "ctc" is a `Padded` of log-probabilities (B, T, V + 1). "transducer" is
            the joint's two inputs, of shapes (B, T, H) and (B, U + 1, H).
        progress: The share of the run's steps that is done. It is 0 in validation.
        pronunciations: The batch's transcripts word by word, if a head's loss needs them.
        counts: What the heads' terms have counted in each utterance, (B,) by name.
    """

    model: SpeechModel
    features: Padded
    encoded: Padded
    states: list[Padded]
    outputs: dict[str, Any] = field(default_factory=dict)
    progress: float = 0.0
    pronunciations: list[Pronunciations] = field(default_factory=list)
    counts: dict[str, Tensor] = field(default_factory=dict)


class LossTerm(Protocol):
    """One term of the objective: a function, or an `nn.Module` whose parameters are trained too."""

    def __call__(self, forward: Forward, batch: Batch, step: int, /) -> Tensor:
        """Return a scalar, summed over the batch. Training divides it by `batch.count`.

        Args:
            forward: The model's outputs for `batch`.
            batch: Its `audio` (B, samples), `tokens` (B, U), `texts` and `ids`.
            step: The optimiser step that this batch belongs to, counted from 1.
        """


NO_PATH = "no_path"  # in `Forward.counts`, in place of CTC's rule for which rows are too short
WeightedTerms = dict[str, tuple[float, LossTerm]]
# Builds the module that a section of the model's config names: (section, key, **sizes).
BuildPart = Callable[..., Any]


class HeadLoss(NamedTuple):
    """A head's part of the objective."""

    terms: WeightedTerms  # the one named after the head is its validation loss too
    backend: Callable[[torch.device], str]  # names the implementation, for the log
    weight: float | None = None  # beside other heads; None takes what they leave of 1
    views: int = 1  # copies of each utterance, each under masks of its own
    needs_states: bool = False  # of every block
    includes_prompt: bool = False  # among its targets
    needs_pronunciations: bool = False
    shares: tuple[str, ...] = ()  # the names of those `Forward.counts` that are logged per word


class Head(Protocol):
    """All that depends on the kind of head. It wraps the model's submodule called `name`.

    A subclass inherits defaults for the values that have one, and for the methods after `search`.
    """

    name: ClassVar[str]
    by_token: ClassVar[tuple[str, ...]]  # its weights that have a row for each token
    one_token_a_frame: ClassVar[bool]  # if so, its loss skips utterances with more tokens
    Options: ClassVar[type[Any]]  # a dataclass of its `loss.*` keys, all with defaults
    alignment_priority: ClassVar[int] = 0  # a model's highest does forced alignment by default
    takes_prompt: ClassVar[bool] = False  # if not, it only transcribes, and learns no translation
    gives_times: ClassVar[bool] = True  # if not, a head that does aligns its hypotheses
    can_rescore: ClassVar[bool] = False  # if so, it has `score`, for another head's n-best
    can_align_words: ClassVar[bool] = False  # if so, it has `align_words`
    takes_lexicon: ClassVar[bool] = False  # if so, it learns pronunciations, and searches a trie
    format_version: ClassVar[int] = 1  # of a model file that holds it

    def __init__(self, module: Any) -> None: ...

    @staticmethod
    def build(section: Any, part: BuildPart, input_dim: int, vocabulary_size: int) -> nn.Module:
        """The submodule, from the section `model.NAME` of the config."""

    @staticmethod
    def new_section(width: int) -> dict[str, Any]:
        """The section with which `finetune.add_head` adds it to an encoder of this width."""

    @property
    def title(self) -> str:
        """The head's name in messages."""

    def outputs(self, encoded: Padded, batch: Batch) -> Any:
        """What the head's loss terms find in `Forward.outputs`."""

    def loss(self, options: Any, model: SpeechModel) -> HeadLoss:
        """The head's loss terms. An option without effect on `model` raises `UserError`."""

    def search(
        self, encoded: Padded, method: Method, prompts: Sequence[Prompt]
    ) -> list[Hypothesis]:
        """One hypothesis for each utterance of `encoded` (B, T, dim). `prompts` may be empty."""

    @staticmethod
    def section_for(section: dict[str, Any], tokenizer: "Tokenizer") -> dict[str, Any]:
        """Its section of the config, for a model that is new or gets another tokenizer."""
        return section

    def loss_over_pronunciations(self, options: Any, model: SpeechModel) -> HeadLoss:
        """As `loss`, for a tokenizer that `has_alternatives`. By default it learns the first."""
        return self.loss(options, model)

    def align(self, encoded: Tensor, tokens: list[int]) -> Hypothesis | None:
        """The forced alignment of `tokens` with `encoded` (T, dim), or None if T is too small."""
        raise UserError(f"The {self.name} head cannot align. Choose another with decoding.head.")

    def align_words(
        self, encoded: Tensor, transcript: Pronunciations, stars: StarWeights
    ) -> WordAlignment | None:
        """As `align`, through any of each word's pronunciations and OTC's star arcs."""
        raise UserError(f"The {self.name} head aligns only one spelling. Choose a CTC head.")

    def score(
        self, encoded: Tensor, candidates: Sequence[list[int]], prompt: Prompt | None
    ) -> list[float]:
        """The log-probability of each of `candidates`, with its end, given `encoded` (T, dim)."""
        raise UserError(f"The {self.name} head cannot rescore. Leave decoding.rescore out.")

    def stream(self) -> GreedyStream:
        """A new greedy search for one utterance whose encoder states arrive in chunks."""
        raise UserError(f"The {self.name} head cannot stream. Choose another with decoding.head.")

    def graphed_search(self) -> Search | None:
        """The head's greedy search with CUDA graphs, if it has one."""
        return None

    def quantize(self) -> None:
        """Convert to int8, in place, the weights with which that makes a CPU search faster."""
        return
