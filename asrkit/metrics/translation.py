"""BLEU and chrF, as sacrebleu computes them with its defaults."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

CHINESE = {"zh", "zho", "cmn", "yue"}
# Japanese, Thai, Lao, Khmer, Burmese, Tibetan and Dzongkha put no spaces between words.
UNSPACED = {"ja", "th", "lo", "km", "my", "bo", "dz"}
UNSPACED |= {"jpn", "tha", "lao", "khm", "mya", "bod", "dzo"}


class Translation(NamedTuple):
    reference: str
    hypothesis: str
    target_lang: str


def bleu_tokenizer(language: str) -> str:
    """One of sacrebleu's that needs no other package and no download."""
    code = language.replace("_", "-").partition("-")[0].lower()
    if code in CHINESE:
        return "zh"
    return "char" if code in UNSPACED else "13a"


@dataclass(frozen=True)
class Quality:
    """Corpus-level scores from 0 to 100, which do not depend on the order of the rows."""

    bleu: float
    chrf: float
    bleu_signature: str
    chrf_signature: str

    @classmethod
    def of(cls, translations: Sequence[Translation]) -> Self:
        """Each text is tokenized as suits its language, and BLEU's counts are then summed."""
        from sacrebleu import BLEU, CHRF  # slow to import

        groups = defaultdict(list)
        for translation in translations:
            groups[bleu_tokenizer(translation.target_lang)].append(translation)
        scores, signatures = [], []
        for tokenizer, own in sorted(groups.items()):
            bleu = BLEU(tokenize=tokenizer, force=True)  # `force` only silences a warning
            scores.append(bleu.corpus_score(*sides(own)))
            signatures.append(str(bleu.get_signature()))
        total = BLEU.compute_bleu(
            np.sum([score.counts for score in scores], axis=0).tolist(),
            np.sum([score.totals for score in scores], axis=0).tolist(),
            sum(score.sys_len for score in scores),
            sum(score.ref_len for score in scores),
            bleu.smooth_method,
        )
        chrf = CHRF()
        f_score = chrf.corpus_score(*sides(translations)).score
        return cls(total.score, f_score, " ".join(signatures), str(chrf.get_signature()))


def sides(translations: Sequence[Translation]) -> tuple[list[str], list[list[str]]]:
    """As sacrebleu takes them: the hypotheses, and a list of one set of references."""
    return [x.hypothesis for x in translations], [[x.reference for x in translations]]
