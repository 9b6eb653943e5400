"""The `decoding` keys, and the search that they ask for."""

import logging
import os
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import torch

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.readers.fields import clean_text
from asrkit.data.readers.lines import text_lines
from asrkit.decoding.lexicon_beam import DEFAULT_BEAM, trie_of
from asrkit.decoding.lm.arpa import read_arpa
from asrkit.decoding.lm.fusion import Automaton, Fusion, phrase_automaton
from asrkit.decoding.search import MAX_CANDIDATES, Method
from asrkit.errors import UserError
from asrkit.files import expand_home
from asrkit.heads import Head, HeadName, choose_head, heads_of
from asrkit.limits import LONGEST_UTTERANCE_SECONDS as LONGEST
from asrkit.nn.conformer import ChunkContext
from asrkit.nn.model import SpeechModel
from asrkit.settings import CountOrZero, NonNegative, Range, construct
from asrkit.text.aggregate import AggregateTokenizer
from asrkit.text.lexicon import Lexicon
from asrkit.text.prompts.fields import PromptKeys
from asrkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

BeamWidth = Annotated[int, Range("a whole number from 1 to 256", lambda n: 1 <= n <= 256)]
Window = Annotated[float, Range(f"seconds from 1 to {LONGEST:g}", lambda s: 1 <= s <= LONGEST)]
LONGEST_DEFAULT_WINDOW = 30.0
# Audio a little longer than the training utterances causes fewer errors than a cut does.
DEFAULT_WINDOW_SLACK = 1.5
DECODER_WINDOW_SLACK = 1.2  # enough for a validation set that is like the training set
LONGEST_PHRASE = 200  # characters
REQUIRES = {
    "lm_weight": "lm",
    "token_bonus": "lm",
    "boost_weight": "boost",
    "rescore_weight": "rescore",
}
NOT_FOR_STREAMS = {"beam", "window", "agc", "lm", "boost", "cuda_graphs", "rescore"}


@dataclass(frozen=True)
class SearchKeys:
    """The `decoding` keys that choose the search, and cut long audio for it."""

    head: HeadName | None = None
    beam: BeamWidth | None = None
    nbest: BeamWidth = 1
    window: Window | None = None
    lm: str | None = None
    lm_weight: NonNegative = 0.3
    token_bonus: float = 1.0
    boost: str | None = None
    boost_weight: NonNegative = 0.7
    cuda_graphs: bool = False
    stream: bool = False
    lookahead: CountOrZero | ChunkContext | None = None
    agc: bool = True


@dataclass(frozen=True)
class Decoding(PromptKeys, SearchKeys):  # in this order, the search's fields come first
    """The `decoding` keys, which `configs/inference.yaml` explains."""

    rescore: bool = False
    rescore_weight: NonNegative = 0.5

    @classmethod
    def parse(cls, section: Any) -> Self:
        """Check the keys that a user gave, to a command or to `asrkit.load`."""
        for key in ("lm", "boost"):
            if isinstance(section, dict) and isinstance(section.get(key), str | os.PathLike):
                section = section | {key: expand_home(section[key])}
        return construct(cls, section, "decoding")

    def __post_init__(self) -> None:
        if self.nbest > (self.beam or 1):
            raise ValueError(
                f"nbest={self.nbest} needs a beam at least as wide. Raise decoding.beam"
            )
        changed = [key for key, value in vars(self).items() if value != getattr(Decoding, key)]
        for key in changed:
            if key in REQUIRES and REQUIRES[key] not in changed:
                raise ValueError(
                    f"{key} has no effect without decoding.{REQUIRES[key]}. Leave it out"
                )
            if self.stream and key in NOT_FOR_STREAMS and (key, self.beam) != ("beam", 1):
                raise ValueError(f"{key} is not offered beside stream. Leave one out")
        if self.rescore and self.beam in (None, 1):
            raise ValueError("rescore ranks the hypotheses of a beam. Add decoding.beam=8")

    def choose_head(self, bundle: ModelBundle) -> Head:
        """The head that searches. With `rescore`, that is not the one which ranks its beam."""
        model = bundle.model
        head = choose_head(model, self.head or bundle.default_head)
        if not self.rescore:
            return head
        heads = heads_of(model).values()
        first_pass = [x for x in heads if not x.can_rescore]
        if len(first_pass) in (0, len(heads)):
            raise UserError(
                "decoding.rescore needs a head that searches and another that ranks its beam, as "
                f"heads=attention_ctc has. This model has only {' and '.join(model.heads)}, so "
                "leave it out."
            )
        if self.head and head.can_rescore:
            raise UserError(
                f"With decoding.rescore, the {head.title} head ranks the beam of another. Set "
                f"decoding.head={first_pass[0].name}, or leave either key out."
            )
        return head if self.head else first_pass[0]

    def choose_lookahead(self, model: SpeechModel) -> None:
        if self.lookahead is None:
            return
        if choices := getattr(model.encoder, "chunk_contexts", None):
            if not isinstance(self.lookahead, list):
                example = ",".join(str(max(sizes)) for sizes in choices)
                raise UserError(
                    "This model's decoding.lookahead is [left,chunk,right], in frames. Give all "
                    f"three, as in decoding.lookahead=[{example}]."
                )
            model.encoder.chunk_context = self.lookahead  # type: ignore[assignment]
            return
        contexts = getattr(model.encoder, "contexts", None) or []
        if self.lookahead not in (trained := [right for _, right in contexts if right >= 0]):
            remedy = f"Choose one of {trained} frames" if trained else "Leave it out"
            raise UserError(
                f"This model was not trained with decoding.lookahead={self.lookahead}. {remedy}."
            )
        model.encoder.contexts = sorted(contexts, key=lambda pair: pair[1] != self.lookahead)  # type: ignore[assignment]

    def limits(self, bundle: ModelBundle, head: Head | None = None) -> tuple[float, float]:
        """In seconds: the longest audio that is not cut, and the longest chunk of longer audio."""
        if self.window is not None:
            return self.window, self.window
        trained = max(1.0, bundle.longest_training_utterance or LONGEST_DEFAULT_WINDOW)
        window = min(trained, LONGEST_DEFAULT_WINDOW)
        if head is None or head.gives_times:
            return window * DEFAULT_WINDOW_SLACK, window
        # A head that does not follow the frames already drops words near the longest it has seen.
        chunk = min(trained / DEFAULT_WINDOW_SLACK, LONGEST_DEFAULT_WINDOW)
        longest = min(trained * DECODER_WINDOW_SLACK, LONGEST_DEFAULT_WINDOW * DEFAULT_WINDOW_SLACK)
        return longest, max(1.0, chunk)

    def method(self, bundle: ModelBundle, head: Head, device: torch.device) -> Method:
        if isinstance(bundle.tokenizer, Lexicon):
            return self.lexicon_method(bundle.tokenizer)
        beam, size, parts = self.beam or 1, len(bundle.tokenizer), []
        candidates = beam * max(size, beam)  # a step also compares the beam with itself
        if beam > 1 and candidates > MAX_CANDIDATES:
            raise UserError(
                f"decoding.beam={self.beam} times this model's {size:,} tokens is more than the "
                f"{MAX_CANDIDATES:,} that a search holds. Lower it to "
                f"{max(1, MAX_CANDIDATES // size)} or less."
            )
        if self.lm is not None:
            parts.append((read_arpa(self.lm, bundle.tokenizer.pieces), self.lm_weight))
        if self.boost is not None:
            parts.append((read_phrases(self.boost, bundle.tokenizer), self.boost_weight))
        parts = [(automaton.to(device), weight) for automaton, weight in parts if weight]
        bonus = self.token_bonus * self.lm_weight if self.lm is not None else 0.0
        # Keep the whole beam, since several of its hypotheses may spell the same text.
        nbest = beam if self.nbest > 1 else 1
        method = Method(beam, nbest, Fusion(parts, bonus) if parts else None)
        if self.rescore:
            method = replace(method, rescore=self.rescore_weight)
        if not method.is_greedy:
            method = replace(method, utterances_at_once=max(1, MAX_CANDIDATES // candidates))
        graphed = head.graphed_search() if method.is_greedy and device.type == "cuda" else None
        if graphed and self.cuda_graphs:
            log.info("Greedy search runs with CUDA graphs (decoding.cuda_graphs).")
            return Method(graphed=graphed)
        if self.cuda_graphs:
            log.warning(
                "CUDA graphs stay off. They need a GPU, greedy search, and a head that has them, "
                "such as a transducer with one of asrkit's predictors."
            )
        elif graphed and not self.stream:
            log.info("Greedy search runs without CUDA graphs.")
        return method

    def lexicon_method(self, lexicon: Lexicon) -> Method:
        for key in ("boost", "cuda_graphs"):
            if getattr(self, key):
                raise UserError(
                    f"decoding.{key} is not offered for a model of phones. Leave it out."
                )
        fusion = None
        if self.lm is not None:
            lm = read_arpa(self.lm, [*lexicon.entries], are_words=True)
            fusion = Fusion([(lm, self.lm_weight)], self.token_bonus * self.lm_weight)
        return Method(self.beam or DEFAULT_BEAM, self.nbest, fusion, trie=trie_of(lexicon))


def refuse_offline_head(model: SpeechModel, head: Head) -> None:
    """A head's own refusal suggests another head, which this model may lack."""
    try:
        head.stream()
    except UserError as error:
        if len(model.heads) > 1:
            raise
        raise UserError(
            f"This model cannot stream: its only head, {head.title}, needs the whole utterance. "
            "Transcribe whole utterances with it, or train one with encoder=streaming and a "
            "transducer or CTC head."
        ) from error


def read_phrases(path: str, tokenizer: Tokenizer) -> Automaton:
    """An aggregate tokenizer spells a phrase in each of its languages that can write it."""
    phrases = []
    languages = tokenizer.languages if isinstance(tokenizer, AggregateTokenizer) else [None]
    for line, text in text_lines(path):
        if len(text) > LONGEST_PHRASE:
            raise UserError(
                f"{path}:{line}: over {LONGEST_PHRASE} characters. Write one phrase a line."
            )
        text = clean_text(text)
        spellings = (tokenizer.encode(text, language) for language in languages)
        known = [tokens for tokens in spellings if set(tokens).isdisjoint(tokenizer.unknown_ids)]
        if not known:
            lacking = ", ".join(map(repr, tokenizer.unknown_characters(text)))
            raise UserError(
                f"{path}:{line}: the model cannot write {lacking}. Spell the phrase as the model "
                "would, or remove it."
            )
        phrases += known
    if not phrases:
        raise UserError(f"{path}: the file is empty. Write a word or a phrase on each line.")
    return phrase_automaton(phrases, len(tokenizer))
