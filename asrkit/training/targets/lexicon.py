"""Read `tokenizer.lexicon`, and say how much of the training text it covers."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from statistics import median
from textwrap import shorten

from asrkit.data.readers.lines import text_lines
from asrkit.errors import UserError
from asrkit.text.composition import composed
from asrkit.text.coverage import listed
from asrkit.text.lexicon import Lexicon, phones_in
from asrkit.text.tags import UNKNOWN
from asrkit.text.tokenizer import Tokenizer
from asrkit.training.config import TokenizerConfig

log = logging.getLogger(__name__)

ALIGN_LEXICON = "phones/align_lexicon.txt"  # of Kaldi's data/lang; it has each word twice
FILES = ("lexicon.txt", "lexiconp.txt", ALIGN_LEXICON)
NO_WORDS = {"<eps>", "<blk>", "<star>", "<s>", "</s>", "#0"}
MOST_UNKNOWN = 0.5  # of the training text's words
MOST_WHOLE_WORDS = 10_000  # a small lexicon may have a unit for each word, or for each syllable
LAYOUT = "Write a word and its phones on each line, with spaces between."
_COMMENT = re.compile(r"^;;;.*|(?<!\S)#\s(?=.*[a-z]{3}).*")  # before no word, # may be a phone
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")  # CMUdict's WORD(2)
_DISAMBIGUATION = re.compile(r"#\d+$")
_POSITION = re.compile(r"_[BIES]$")  # in the word
_FRACTION = re.compile(r"\d*[.,]\d+(e[-+]?\d+)?|\d+e-\d+", re.IGNORECASE)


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
        silence = named or usual_silence(phones_in(entries), place)
    elif silence:
        refuse_mistyped_silence(silence, phones_in(entries))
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
    rows = [*rows_of(file)]
    if rows and all(len(rest) == 1 and rest[0].isdigit() for *_, rest in rows):
        raise UserError(f"{file}: this is a symbol table. Give the lexicon.txt, or its folder.")
    # A digit may be a phone, as in X-SAMPA, so 1 is a probability only in a column of those.
    firsts = {rest[0] for *_, rest in rows if rest}
    symbols = {x for *_, rest in rows for x in rest}
    fractions = {*filter(_FRACTION.fullmatch, symbols)}
    disambiguation, no_phones = {*filter(_DISAMBIGUATION.match, symbols)}, NO_WORDS | fractions
    probabilities = fractions | {"1"} if firsts == {"1"} or firsts & fractions else set()
    needs_probabilities = file.name.startswith("lexiconp")  # MFA's lines may go without
    has_words_twice = all(rest[:1] == [word] and rest[1:] for _, word, rest in rows)
    entries: dict[str, list[list[str]]] = {}
    for line, word, rest in rows:
        if word in NO_WORDS:
            continue
        if has_words_twice or (rest and rest[0] in probabilities):
            rest = rest[1:]
        elif needs_probabilities and probabilities:
            raise UserError(f"{file}:{line}: {word!r:.60} has no probability. Write one after it.")
        phones = [x for x in dropwhile(fractions.__contains__, rest) if x not in disambiguation]
        if not phones:
            raise UserError(f"{file}:{line}: {word!r:.60} has no phones. {LAYOUT}")
        if wrong := [x for x in phones if x in no_phones]:
            raise UserError(f"{file}:{line}: {wrong[0]} is no phone. {LAYOUT}")
        entries.setdefault(_VARIANT.sub("", word), []).append(phones)
    if not entries:
        raise UserError(f"{file}: it has no words. {LAYOUT}")
    if len(entries) > MOST_WHOLE_WORDS and median(len(x[0]) for x in entries.values()) == 1:
        raise UserError(f"{file}: most of its words have one phone. Put spaces between the phones.")
    return entries


def rows_of(file: Path) -> Iterator[tuple[int, str, list[str]]]:
    """Each line's number, its word, and its other fields."""
    for line, text in text_lines(str(file)):
        text = _COMMENT.sub("", composed(text)).strip()
        first, tab, _ = text.partition("\t")
        if tab and len(first.split()) > 1:  # its second word would pass for a phone
            raise UserError(
                f"{file}:{line}: {first!r:.60} before the tab is more than one word. Give each "
                "word a line, or join them with _ here and in the transcripts."
            )
        if text:
            word, *rest = text.split()
            yield line, word, rest


def first_line_of(folder: Path, *names: str) -> str | None:
    files = (folder / name for name in names if (folder / name).is_file())
    return next((text for file in files for _, text in text_lines(str(file))), None)


def usual_silence(phones: set[str], folder: Path) -> str | None:
    """icefall's tokens.txt has SIL even if no word does."""
    if (table := folder / "tokens.txt").is_file():
        phones = phones | {text.split()[0] for _, text in text_lines(str(table))}
    return next((name for name in ("SIL", "sil") if name in phones), None)


def refuse_mistyped_silence(name: str, phones: set[str]) -> None:
    """Any name that the lexicon lacks becomes a new phone."""
    meant = {x.lower(): x for x in sorted(phones)} | {"none": "null"}
    if name not in phones and name.lower() in meant:
        raise UserError(
            f"tokenizer.silence={name} would add a phone of that name. Did you mean "
            f"tokenizer.silence={meant[name.lower()]}?"
        )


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
        f"pronunciations; optional silence: {silence}"
    )
    shown = shorten(" ".join(lexicon.pieces), 400, placeholder=" ...")
    log.info(f"           {len(lexicon):,} phones: {shown}")
    if unknown:
        log.warning(
            f"The lexicon {lacks}, which are learnt as {lexicon.unknown_word}, pronounced "
            f"{lexicon.pieces[lexicon.unknown_id]}: {listed(unknown)}."
        )
    else:
        log.info(f"           it has all {total:,} words in data.train")
    if unheard := unheard_phones(counted):
        log.warning(
            "No word in data.train has these phones, so the model will not learn them. If they "
            f"are no phones, correct {name}. With the number of its words that have each: "
            f"{listed(unheard)}."
        )
    return counted


def unheard_phones(lexicon: Lexicon) -> Counter[str]:
    """The phones of no counted word, silence and noise aside, with the words that have each."""
    heard = {phone for word in lexicon.counts for one in lexicon.entries[word] for phone in one}
    unheard = set(range(len(lexicon))) - heard - {lexicon.silence, lexicon.unknown_id}
    of_words = (set().union(*own) & unheard for own in lexicon.entries.values())
    return Counter(lexicon.pieces[phone] for own in of_words for phone in sorted(own))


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
