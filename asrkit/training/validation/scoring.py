"""The error rate by which a run picks its best model: WER or CER, raw or normalised."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Literal

import numpy as np

from asrkit.cjk import UNSPACED
from asrkit.data.corpus import Corpus
from asrkit.data.records import Utterance
from asrkit.evaluation.scoring import AUTOMATIC, ENGLISH_HINT, ScoringConfig
from asrkit.text.normalization import Normalizer
from asrkit.text.prompts.prompter import Prompter
from asrkit.text.style import Style, mismatch
from asrkit.types import Prompt

log = logging.getLogger(__name__)

SAMPLED_REFERENCES = 2000  # of each validation set


class ValidationScoring:
    """All the models in one ranking are scored alike, so it is chosen before the first is."""

    def __init__(self, config: ScoringConfig) -> None:
        self.config = config
        self.asked = config.normalizer()
        self.ranks_pretrained = True
        self.matched_targets: dict[str, Style] = {}  # by validation set, from `match_targets`
        # A checkpoint stores these two.
        self.normalizes_unasked = False
        self.ranks_by: Literal["wer", "cer"] = "wer"

    @property
    def normalizer(self) -> Normalizer | None:
        return AUTOMATIC if self.normalizes_unasked else self.asked

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the substitutions, whose file may be edited between two starts of a run."""
        if not (self.asked and self.config.substitutions):
            return {}
        table = repr(sorted(self.asked.substitutions.items()))
        return {"scoring.substitutions": hashlib.sha256(table.encode()).hexdigest()}

    def choose_rate(self, sets: Iterable[Corpus]) -> None:
        """CER, if the references have more characters of scripts without spaces than words."""
        characters = words = 0
        for corpus in sets:
            stride = -(-len(corpus) // SAMPLED_REFERENCES)
            text = " ".join(corpus[row].text for row in range(0, len(corpus), stride))
            characters += stride * len(UNSPACED.findall(text))
            words += stride * len(text.split())
        self.ranks_by = "cer" if characters > words else "wer"
        if self.ranks_by == "cer":
            log.info(
                "The references are in a script without spaces, where a word for WER is a whole "
                "phrase. So the best model is picked by CER."
            )

    def match_targets(
        self, prompter: Prompter, targets: Iterable[Utterance], sets: Mapping[str, Corpus]
    ) -> None:
        """Have `choose` compare each reference with a training target that has the same prompt.

        A prompt says whether to punctuate, so the mix of prompts in training says nothing of how
        the model will write under one. A reference whose prompt no target has stands for itself.
        """

        def prompt_of(row: Utterance) -> Prompt:
            return prompter.prompt({**(row.fields or {}), "decodercontext": None})

        texts = defaultdict(list)
        for row in targets:
            texts[prompt_of(row)].append(row.text)
        turns = {prompt: cycle(own) for prompt, own in texts.items()}
        for name, corpus in sets.items():
            places = np.linspace(0, len(corpus), SAMPLED_REFERENCES, endpoint=False).astype(int)
            rows = ((corpus[row].text, turns.get(prompt_of(corpus[row]))) for row in places)
            self.matched_targets[name] = Style.of(next(own) if own else x for x, own in rows)

    def pooled_targets(self, targets: Style) -> Style:
        return sum(self.matched_targets.values(), Style()) if self.matched_targets else targets

    def choose(
        self, targets: Style, references: dict[str, Style], hypotheses: dict[str, Style]
    ) -> None:
        """The last two are by validation set. A model that starts from scratch has no hypotheses.

        The targets count too, since the model will come to write as they do.
        """
        reasons = [
            f"In {name}, {reason}"
            for side, styles in (
                ("model's hypotheses", hypotheses),
                ("training targets", self.matched_targets or dict.fromkeys(references, targets)),
            )
            for name, style in styles.items()
            if (reason := mismatch(references[name], style, side))
        ]
        self.normalizes_unasked = self.config.is_automatic and bool(reasons)
        if self.normalizes_unasked:
            log.warning(
                f"{reasons[0]}. So validation ignores case and punctuation, and the best model is "
                f"picked by that normalised {self.ranks_by.upper()}; scoring.normalize=[] picks "
                f"by the raw one. {ENGLISH_HINT}"
            )
        # A normalised WER would let the pretrained model win without what the run is to teach.
        written, wanted = sum(hypotheses.values(), Style()), sum(references.values(), Style())
        targets = self.pooled_targets(targets)
        taught = [name for name in targets.beyond(written) if name in wanted.beyond(written)]
        self.ranks_pretrained = not (self.normalizes_unasked and taught)
        if not self.ranks_pretrained:
            log.info(
                f"The run teaches {' and '.join(taught)}, which the pretrained model does not "
                "write, so that model does not compete for best."
            )


def warn_of_lost_style(targets: Style, hypotheses: Style) -> None:
    """`hypotheses` are those of the model that is about to be fine-tuned."""
    if lost := hypotheses.beyond(targets):
        log.warning(
            f"The model writes {' and '.join(lost)}, and the training targets do not, so they "
            f"will teach it to drop its {' and '.join(lost)}. To prevent that, train on "
            "transcripts that are written as the model writes."
        )
