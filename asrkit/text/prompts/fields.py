"""The fields of a row that make up its prompt, under NeMo's names, and the keys for defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

Fields = Mapping[str, Any]
Switch = bool | int | str | None  # yes or no, in any of the spellings that manifests use


@dataclass(frozen=True)
class PromptKeys:
    """The `decoding` keys that give a prompt's fields to the rows that lack them."""

    source_lang: str | None = None
    target_lang: str | None = None
    pnc: Switch = None
    task: str | None = None
    itn: Switch = None
    timestamp: Switch = None
    diarize: Switch = None
    emotion: str | None = None
    decodercontext: str | None = None

    @property
    def prompt_fields(self) -> dict[str, str]:
        """Those that are set."""
        return prompt_fields(vars(self))


NAMES = tuple(key.name for key in fields(PromptKeys))
LANGUAGES = ("source_lang", "target_lang")
# A column called `task` or `emotion` may mean anything, so only these show that a row has a prompt.
PROMPTING = frozenset({*LANGUAGES, "pnc"})


def prompt_fields(row: Fields | None) -> dict[str, str]:
    """The prompt's fields that `row` gives, as text, and a `<|token|>` by its name."""
    row = row or {}
    found = {name: row[name] for name in NAMES if row.get(name) not in (None, "")}
    if row.get("taskname"):
        found["task"] = row["taskname"]
    return {name: str(x) if name == "decodercontext" else _word(x) for name, x in found.items()}


def asks_to_translate(own: Mapping[str, str]) -> bool:
    return len({own[name] for name in LANGUAGES if name in own}) > 1


def language_field(row: Fields | None) -> str | None:
    """The language of a row that has no prompt: NeMo's `lang`, or lhotse's `language`."""
    row = row or {}
    found = next((row[name] for name in ("lang", "language") if row.get(name)), None)
    return None if found is None else _word(found)


def _word(value: Any) -> str:
    if isinstance(value, bool):  # YAML reads yes and no so, and Norwegian's code too
        return "yes" if value else "no"
    return str(value).strip().removeprefix("<|").removesuffix("|>")
