"""The `scoring` keys, which `evaluate`, `score`, `train` and `finetune` share."""

from dataclasses import dataclass
from typing import Literal

from asrkit.data.readers.fields import clean_text
from asrkit.data.readers.lines import text_lines
from asrkit.errors import UserError
from asrkit.files import expand_home
from asrkit.text.normalization import Name, Normalizer, as_names

# The normaliser for texts that plainly differ in case or punctuation. It suits any language.
AUTOMATIC = Normalizer(["case", "punctuation"], {})
ENGLISH_HINT = "For English, scoring.normalize=[english] also evens out numbers and spellings."


@dataclass(frozen=True)
class ScoringConfig:
    normalize: Literal["auto"] | Name | list[Name]
    substitutions: str | None

    @property
    def is_automatic(self) -> bool:
        """Whether the user has left it to asrkit to normalise or not."""
        return self.normalize == "auto" and self.substitutions is None

    def normalizer(self) -> Normalizer | None:
        """The normaliser that the keys ask for, if any."""
        names = [] if self.normalize == "auto" else as_names(self.normalize)
        table = {} if self.substitutions is None else read_substitutions(self.substitutions)
        return Normalizer(names, table) if names or table else None


def read_substitutions(path: str) -> dict[str, str]:
    table = {}
    for line, text in text_lines(expand_home(path), strip=False):
        old, separator, new = text.partition("=>" if "=>" in text else "\t")
        if not (separator and old.strip()):
            raise UserError(
                f"{path}:{line}: this is not a substitution. Write it as `mr => mister`, or with "
                "a tab between the two; `uh =>` removes a word."
            )
        table[clean_text(old)] = clean_text(new)
    if not table:
        raise UserError(f"{path}: the file is empty. Write `mr => mister` and the like.")
    return table
