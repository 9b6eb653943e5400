"""The error rate by which a run picks its best model: WER or CER, raw or normalised."""

import hashlib
import logging
from collections.abc import Iterable
from typing import Literal

from asrkit.cjk import UNSPACED
from asrkit.data.corpus import Corpus
from asrkit.evaluation.scoring import AUTOMATIC, ENGLISH_HINT, ScoringConfig
from asrkit.text.normalization import Normalizer
from asrkit.text.style import Style, mismatch

log = logging.getLogger(__name__)

SAMPLED_REFERENCES = 2000  # of each validation set


class ValidationScoring:
    """All the models in one ranking are scored alike, so it is chosen before the first is."""

    def __init__(self, config: ScoringConfig) -> None:
        self.config = config
        self.asked = config.normalizer()
        self.ranks_pretrained = True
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
                ("training targets", dict.fromkeys(references, targets)),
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
