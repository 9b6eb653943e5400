"""Read `tokenizer.lexicon`, and say how much of the training text it covers."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from asrkit.data.readers.lines import text_lines
from asrkit.errors import UserError
from asrkit.text.composition import composed
from asrkit.text.coverage import listed
from asrkit.text.lexicon import Lexicon
from asrkit.text.tags import UNKNOWN
from asrkit.text.tokenizer import Tokenizer
from asrkit.training.config import TokenizerConfig

log = logging.getLogger(__name__)

ALIGN_LEXICON = "phones/align_lexicon.txt"  # of Kaldi's data/lang; it has each word twice
FILES = ("lexicon.txt", "lexiconp.txt", ALIGN_LEXICON)
NO_WORDS = {"<eps>", "<blk>", "<star>", "<s>", "</s>", "#0"}
MOST_UNKNOWN = 0.5  # of the training text's words
LAYOUT = "Write a word and its phones on each line, with spaces between."
_COMMENT = re.compile(r"^;;;.*|\s#\s(?=.*[a-z]{3}).*")  # CMUdict's; elsewhere # may be a phone
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")  # CMUdict's WORD(2)
_DISAMBIGUATION = re.compile(r"#\d+")
_POSITION = re.compile(r"_[BIES]$")  # in the word
_FRACTION = re.compile(r"\d*\.\d+(e-?\d+)?|\d+e-\d+")


def read_lexicon(path: str, silence: str | None = "auto") -> Lexicon:
    """From a file, or a Kaldi or icefall folder. `silence` is as `tokenizer.silence`."""
    place = Path(path)
    entries = read_entries(lexicon_file(place))
    if (place / "phones/word_boundary.txt").is_file():
        entries = {
            word: [[_POSITION.sub("", phone) for phone in one] for one in own]
            for word, own in entries.items()
        }
    if silence == "auto":
        named = first_line_of(place, "optional_silence.txt", "phones/optional_silence.txt")
        silence = named or usual_silence(entries, place)
    lexicon = Lexicon.of(entries, silence, first_line_of(place, "oov.txt") or UNKNOWN)
    return replace(lexicon, source=hashlib.sha256(lexicon.serialized).hexdigest())


def lexicon_file(place: Path) -> Path:
    if not place.is_dir():
        return place
    if found := next((place / name for name in FILES if (place / name).is_file()), None):
        return found
    raise UserError(
        f"{place}: this folder has none of {', '.join(FILES)}. Set tokenizer.lexicon to a Kaldi "
        "or icefall lang folder, or to the lexicon's file."
    )


def read_entries(file: Path) -> dict[str, list[list[str]]]:
    lines = ((n, _COMMENT.sub("", composed(text)).split()) for n, text in text_lines(str(file)))
    rows = [(n, fields[0], fields[1:]) for n, fields in lines if fields]
    # A digit may be a phone, as in X-SAMPA, so 1 is a probability only in a column of those.
    has_probabilities = all(x and (x[0] == "1" or _FRACTION.fullmatch(x[0])) for *_, x in rows)
    has_words_twice = all(rest[:1] == [word] and rest[1:] for _, word, rest in rows)
    entries: dict[str, list[list[str]]] = {}
    for line, word, rest in rows:
        if word in NO_WORDS:
            continue
        rest = rest[1:] if has_probabilities or has_words_twice else rest
        phones = [x for x in rest if not (_DISAMBIGUATION.fullmatch(x) or _FRACTION.fullmatch(x))]
        if not phones:
            raise UserError(f"{file}:{line}: {word!r:.60} has no phones. {LAYOUT}")
        if reserved := NO_WORDS.intersection(phones):
            raise UserError(f"{file}:{line}: {min(reserved)} is no phone. Remove it.")
        entries.setdefault(_VARIANT.sub("", word), []).append(phones)
    if not entries:
        raise UserError(f"{file}: it has no words. {LAYOUT}")
    if all(len(rest) == 1 and rest[0].isdigit() for *_, rest in rows):
        raise UserError(f"{file}: this is a symbol table. Give the lexicon.txt, or its folder.")
    return entries


def first_line_of(folder: Path, *names: str) -> str | None:
    files = (folder / name for name in names if (folder / name).is_file())
    return next((text for file in files for _, text in text_lines(str(file))), None)


def usual_silence(entries: dict[str, list[list[str]]], folder: Path) -> str | None:
    """icefall's tokens.txt has SIL even if no word does."""
    phones = {phone for own in entries.values() for one in own for phone in one}
    if (table := folder / "tokens.txt").is_file():
        phones.update(text.split()[0] for _, text in text_lines(str(table)))
    return next((name for name in ("SIL", "sil") if name in phones), None)


def new_lexicon(config: TokenizerConfig, texts: Sequence[str]) -> Lexicon:
    assert config.lexicon is not None
    lexicon = read_lexicon(config.lexicon, config.silence).in_case_of(texts)
    return for_training(lexicon, texts, config.lexicon, "Give a lexicon that has them")


def for_training(lexicon: Lexicon, texts: Sequence[str], name: str, remedy: str) -> Lexicon:
    """`lexicon` with the counts of the words in `texts`, unless it lacks most of them."""
    counted, unknown = lexicon.counting(texts), Counter[str]()
    for text in texts:
        unknown.update(lexicon.unknown_characters(text))
    total = sum(counted.counts.values()) - sum(lexicon.counts.values())
    share = unknown.total() / max(total, 1)
    lacks = f"lacks {unknown.total():,} of {total:,} words in data.train ({share:.1%})"
    if share > MOST_UNKNOWN:
        raise UserError(
            f"{name} {lacks}: {listed(unknown)}. {remedy}, and text with spaces between its words."
        )
    silence = "none" if lexicon.silence is None else lexicon.pieces[lexicon.silence]
    log.info(
        f"Lexicon    {len(lexicon.entries):,} words, {sum(map(len, lexicon.entries.values())):,} "
        f"pronunciations, {len(lexicon):,} phones; optional silence: {silence}"
    )
    if unknown:
        log.warning(
            f"The lexicon {lacks}, which are learnt as {lexicon.unknown_word}, pronounced "
            f"{lexicon.pieces[lexicon.unknown_id]}: {listed(unknown)}."
        )
    else:
        log.info(f"           it has all {total:,} words in data.train")
    return counted


def refuse_changed_lexicon(config: TokenizerConfig, stored: Tokenizer) -> None:
    """A resumed run has its lexicon from the checkpoint, so an edit would have no effect."""
    if not (config.lexicon and isinstance(stored, Lexicon) and Path(config.lexicon).exists()):
        return
    if read_lexicon(config.lexicon, config.silence).source != stored.source:
        raise UserError(
            f"{config.lexicon} has changed since the run began. Restore it to resume the run, or "
            "give the run's model the new one: asrkit finetune with vocabulary=replace and "
            "tokenizer.lexicon, in another run_dir."
        )
