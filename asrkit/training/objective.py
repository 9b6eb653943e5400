"""What training minimises: a weighted sum of the heads' loss terms and the user's."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from asrkit.errors import UserError
from asrkit.heads import HEADS, heads_of
from asrkit.heads.base import NO_PATH, Forward, HeadLoss, WeightedTerms
from asrkit.losses.ctc import too_short
from asrkit.nn.model import SpeechModel
from asrkit.settings import construct, unknown_key
from asrkit.types import Batch, Padded, Prompt, Pronunciations

if TYPE_CHECKING:  # a model is built and trained without SentencePiece
    from asrkit.text.prompts.prompter import Prompter
    from asrkit.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Losses:
    """Sums over a batch. Divide by the batch's `count` for a mean."""

    total: Tensor  # the weighted sum of the terms
    terms: dict[str, Tensor]  # unweighted
    too_short: Tensor | None  # (B,) bool: utterances with fewer frames than a head needs
    words: int  # in the transcripts, if a head's loss takes them word by word
    counts: list[Tensor]  # for each of `Objective.shares`


class Objective:
    def __init__(
        self,
        section: Any,
        model: SpeechModel,
        user_terms: WeightedTerms | None = None,
        tokenizer: "Tokenizer | None" = None,  # this and the next give the `pronunciations`
        prompter: "Prompter | None" = None,
    ) -> None:
        options = head_options(section, model)
        self.model, self.heads = model, heads_of(model)
        self.tokenizer, self.prompter = tokenizer, prompter
        self.losses: dict[str, HeadLoss] = {}
        for name, head in self.heads.items():
            has_alternatives = tokenizer is not None and tokenizer.has_alternatives
            loss_of = head.loss_over_pronunciations if has_alternatives else head.loss
            self.losses[name] = loss_of(options[name], model)
        self.weights = head_weights(self.losses)
        self.views = max(loss.views for loss in self.losses.values())
        self.needs_states = any(loss.needs_states for loss in self.losses.values())
        self.skips_short = any(head.one_token_a_frame for head in self.heads.values())
        self.names = [name for loss in self.losses.values() for name in loss.terms]
        self.user_terms = checked_terms(user_terms or {}, self.names)
        self.names += self.user_terms
        self.shares = [name for loss in self.losses.values() for name in loss.shares]
        self.section = section

    def __reduce__(self) -> tuple[Any, ...]:
        """For ddp_spawn and copies of the module: the heads' terms are closures."""
        return Objective, (self.section, self.model, self.user_terms, self.tokenizer, self.prompter)

    def prompted(self, batch: Batch, prompts: Sequence[Prompt]) -> Batch:
        """`batch` with `prompts`, whose tokens count as targets if a head's loss includes them."""
        is_included = any(loss.includes_prompt for loss in self.losses.values())
        targets = sum(len(prompt.tokens) - 1 for prompt in prompts) if is_included else 0
        return replace(batch, prompts=[*prompts], prompt_targets=targets)

    def pronunciations(self, batch: Batch) -> list[Pronunciations]:
        """A translation's words do not follow the audio, so it gets none."""
        if not any(loss.needs_pronunciations for loss in self.losses.values()):
            return []
        assert self.tokenizer is not None
        assert self.prompter is not None
        languages = map(self.prompter.language, batch.fields or [{}] * len(batch))
        translations = {n for n, prompt in enumerate(batch.prompts) if prompt.translates}
        texts = ("" if n in translations else text for n, text in enumerate(batch.texts))
        return [*map(self.tokenizer.pronunciations, texts, languages)]

    def __call__(self, batch: Batch, step: int, progress: float = 0.0) -> Losses:
        model, transcripts = self.model, self.pronunciations(batch)
        features, size = model.features(batch.audio), len(batch)
        if self.views > 1:  # SpecAugment then masks each copy differently
            features, batch = features.twice(), batch.twice()
        if model.has_block_states and (self.needs_states or self.user_terms):
            states = [*model.encoder.states(model.masked(features))]  # type: ignore[operator]
        else:
            states = [model.encoder(model.masked(features))]
        encoded = model.conditioned(states[-1], batch.prompts)
        forward = Forward(model, features, encoded, states, {}, progress, transcripts * self.views)
        terms: dict[str, Tensor] = {}
        total: Any = 0.0
        for name, head in self.heads.items():
            forward.outputs[name] = head.outputs(forward.encoded, batch)
            own = self.weighted_sum(self.losses[name].terms, forward, batch, step, terms)
            total = total + self.weights[name] * own
        total = total + self.weighted_sum(self.user_terms, forward, batch, step, terms)
        short = too_short_to_transcribe(forward, batch)[:size] if self.skips_short else None
        words = sum(len(transcript.words) for transcript in transcripts)
        counts = [batch.sum_over_transcripts(forward.counts[x]) / self.views for x in self.shares]
        return Losses(total, terms, short, words, counts)

    def weighted_sum(
        self, terms: WeightedTerms, forward: Forward, batch: Batch, step: int, record: dict
    ) -> Any:
        """As a mean over the views. `record` gets each term's own value."""
        total: Any = 0.0
        for name, (weight, term) in terms.items():
            value = term(forward, batch, step)
            if not isinstance(value, Tensor) or value.ndim:
                found = f"shape {[*value.shape]}" if isinstance(value, Tensor) else repr(value)
                raise UserError(
                    f"The loss term {name} returned {found}. Return one scalar tensor, summed "
                    "over the batch."
                )
            total = total + weight * value
            record[name] = value.detach() / self.views
        return total / self.views

    def validation_loss(self, model: SpeechModel, batch: Batch, encoded: Padded) -> Tensor:
        """The weighted sum of each head's main term, for the model in training or its EMA."""
        features, transcripts = model.features(batch.audio), self.pronunciations(batch)
        forward = Forward(model, features, encoded, [encoded], pronunciations=transcripts)
        total: Any = 0.0
        for name, head in heads_of(model).items():
            forward.outputs[name] = head.outputs(encoded, batch)
            _, term = self.losses[name].terms[name]
            total = total + self.weights[name] * term(forward, batch, 0)
        return total

    def without_user_terms(self) -> "Objective":
        return Objective(self.section, self.model, None, self.tokenizer, self.prompter)

    @property
    def modules(self) -> dict[str, nn.Module]:
        """The user's terms that may have parameters."""
        terms = self.user_terms.items()
        return {name: term for name, (_, term) in terms if isinstance(term, nn.Module)}


def too_short_to_transcribe(forward: Forward, batch: Batch) -> Tensor:
    if NO_PATH in forward.counts:
        return forward.counts[NO_PATH]
    short = too_short(forward.encoded.lengths, batch.tokens)
    if any(translates := [prompt.translates for prompt in batch.prompts]):
        return short & ~torch.tensor(translates).to(short.device, non_blocking=True)
    return short


def head_options(section: Any, model: SpeechModel) -> dict[str, Any]:
    """Split the section `loss` among the kinds of head, each of which has its own keys."""
    if not isinstance(section, Mapping):
        raise UserError(f"loss is a group of keys and cannot be {section!r}. Set loss.KEY.")
    owners = {key.name: name for name, kind in HEADS.items() for key in fields(kind.Options)}
    if unknown := [key for key in section if key not in owners]:
        raise unknown_key(f"loss.{unknown[0]}", [f"loss.{key}" for key in owners])
    options = {}
    for name, kind in HEADS.items():
        own = {key: value for key, value in section.items() if owners[key] == name}
        options[name] = construct(kind.Options, own, "loss")
        changed = [key for key, x in own.items() if x not in (None, getattr(kind.Options, key))]
        if changed and name not in model.heads:
            article = "an" if name[0] in "aeiou" else "a"
            raise UserError(
                f"loss.{changed[0]} has no effect without {article} {name} head. Leave it out."
            )
    return options


def head_weights(heads: dict[str, HeadLoss]) -> dict[str, float]:
    """The heads that name no weight split what the others leave of 1."""
    named = {name: loss.weight for name, loss in heads.items() if loss.weight is not None}
    rest = (1 - sum(named.values())) / max(1, len(heads) - len(named))
    return {name: named.get(name, rest) for name in heads}


def checked_terms(terms: Any, taken: list[str]) -> WeightedTerms:
    form = 'Write loss_terms={"name": (weight, term)}, where term takes (forward, batch, step).'
    if not isinstance(terms, Mapping):
        raise UserError(f"loss_terms cannot be {terms!r}. {form}")
    for name, entry in terms.items():
        if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)):
            raise UserError(f"loss_terms: {name!r} is no metric name. Use letters, digits and _.")
        if name in taken:
            raise UserError(f"loss_terms: the model has a term called {name}. Use another name.")
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2 and callable(entry[1])
        if not (is_pair and isinstance(entry[0], Real) and math.isfinite(entry[0])):
            raise UserError(f"loss_terms: {name} cannot be {entry!r}. {form}")
    return {name: (float(weight), term) for name, (weight, term) in terms.items()}
