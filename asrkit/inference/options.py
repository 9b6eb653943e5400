"""The `decoding` keys, and the search that they ask for."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.readers.fields import clean_text
from asrkit.data.readers.lines import text_lines
from asrkit.decoding.graphs import GraphedGreedy
from asrkit.decoding.lm.arpa import read_arpa
from asrkit.decoding.lm.fusion import Automaton, Fusion, phrase_automaton
from asrkit.decoding.search import Method
from asrkit.errors import UserError
from asrkit.limits import LONGEST_UTTERANCE_SECONDS
from asrkit.nn.heads import OWN_PREDICTORS
from asrkit.nn.model import SpeechModel
from asrkit.settings import CountOrZero, NonNegative, Range
from asrkit.text.sentencepiece import SentencePieceTokenizer

log = logging.getLogger(__name__)

Width = Annotated[int, Range("a whole number from 1 to 256", lambda n: 1 <= n <= 256)]
Window = Annotated[
    float,
    Range(
        f"seconds from 1 to {LONGEST_UTTERANCE_SECONDS:g}",
        lambda seconds: 1 <= seconds <= LONGEST_UTTERANCE_SECONDS,
    ),
]
LONGEST_DEFAULT_WINDOW = 30.0
# A model copes with a little more than it was trained on, and a cut costs more than that.
DEFAULT_WINDOW_SLACK = 1.5
LONGEST_PHRASE = 200  # characters


@dataclass(frozen=True)
class Decoding:
    """`configs/inference.yaml` says what each means."""

    head: Literal["transducer", "ctc"] | None = None
    beam: Width = 1
    nbest: Width = 1
    window: Window | None = None
    lm: str | None = None
    lm_weight: NonNegative = 0.3
    token_bonus: float = 1.0
    boost: str | None = None
    boost_weight: NonNegative = 0.7
    cuda_graphs: bool = False
    stream: bool = False
    lookahead: CountOrZero | None = None

    def __post_init__(self) -> None:
        if self.nbest > self.beam:
            raise ValueError(
                f"nbest={self.nbest} needs a beam at least as wide. Raise decoding.beam"
            )
        for key, needed in {
            "lm_weight": "lm",
            "token_bonus": "lm",
            "boost_weight": "boost",
        }.items():
            if getattr(self, needed) is None and getattr(self, key) != getattr(Decoding, key):
                raise ValueError(f"{key} has no effect without decoding.{needed}. Leave it out")
        for key in ("beam", "window", "lm", "boost", "cuda_graphs") if self.stream else ():
            if getattr(self, key) != getattr(Decoding, key):
                raise ValueError(f"{key} is not offered beside stream. Leave one out")

    def choose_lookahead(self, model: SpeechModel) -> None:
        if self.lookahead is None:
            return
        contexts = getattr(model.encoder, "contexts", None) or []
        if self.lookahead not in (trained := [right for _, right in contexts if right >= 0]):
            remedy = f"Choose one of {trained} frames" if trained else "Leave it out"
            raise UserError(
                f"This model was not trained with decoding.lookahead={self.lookahead}. {remedy}."
            )
        model.encoder.contexts = sorted(contexts, key=lambda pair: pair[1] != self.lookahead)  # type: ignore[assignment]

    def limits(self, bundle: ModelBundle) -> tuple[float, float]:
        """In seconds: the longest audio that is not cut, and the longest piece of any other."""
        if self.window is not None:
            return self.window, self.window
        trained = max(1.0, bundle.longest_training_utterance or LONGEST_DEFAULT_WINDOW)
        window = min(trained, LONGEST_DEFAULT_WINDOW)
        return window * DEFAULT_WINDOW_SLACK, window

    def method(self, bundle: ModelBundle, head: str, device: torch.device) -> Method:
        parts = []
        if self.lm is not None:
            path = str(Path(self.lm).expanduser())
            parts.append((read_arpa(path, bundle.tokenizer.pieces), self.lm_weight))
        if self.boost is not None:
            path = str(Path(self.boost).expanduser())
            parts.append((read_phrases(path, bundle.tokenizer), self.boost_weight))
        parts = [(automaton.to(device), weight) for automaton, weight in parts if weight]
        bonus = self.token_bonus * self.lm_weight if self.lm is not None else 0.0
        # All of the beam, since several of it may spell the same text.
        nbest = self.beam if self.nbest > 1 else 1
        method = Method(self.beam, nbest, Fusion(parts, bonus) if parts else None)
        if self.stream or not (method.is_greedy and head == "transducer" and device.type == "cuda"):
            if self.cuda_graphs:
                log.warning(
                    "CUDA graphs serve only a greedy transducer search on a GPU, and stay off."
                )
            return method
        transducer = bundle.model.transducer
        if self.cuda_graphs and transducer and isinstance(transducer.predictor, OWN_PREDICTORS):
            log.info("Greedy search runs with CUDA graphs (decoding.cuda_graphs).")
            return Method(greedy_transducer=GraphedGreedy())
        log.info("Greedy search runs without CUDA graphs.")
        return method


def read_phrases(path: str, tokenizer: SentencePieceTokenizer) -> Automaton:
    phrases = []
    for line, text in text_lines(path):
        if len(text) > LONGEST_PHRASE:
            raise UserError(
                f"{path}:{line}: over {LONGEST_PHRASE} characters. Write one phrase a line."
            )
        tokens = tokenizer.encode(text := clean_text(text))
        if tokenizer.unknown_id in tokens:
            lacking = ", ".join(map(repr, tokenizer.unknown_characters(text)))
            raise UserError(
                f"{path}:{line}: the model cannot write {lacking}. Spell the phrase as the model "
                "would, or remove it."
            )
        phrases.append(tokens)
    if not phrases:
        raise UserError(f"{path}: the file is empty. Write a word or a phrase on each line.")
    return phrase_automaton(phrases, len(tokenizer))
