"""NeMo's tokenizers, read and written: characters, SentencePiece, or an aggregate."""

import posixpath
from collections.abc import Callable

from asrkit.checkpoint.nemo.config import CANARY, Config, Section
from asrkit.text.aggregate import SPECIAL, AggregateTokenizer
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.text.tokenizer import Tokenizer, as_sentencepiece

NemoTokenizer = SentencePieceTokenizer | AggregateTokenizer
CANARY_TOKENIZERS = {
    kind: f"nemo.collections.common.tokenizers.canary_tokenizer.{name}"
    for kind, name in (("bpe", "CanaryBPETokenizer"), ("agg", "CanaryTokenizer"))
}
TOKENIZER, VOCABULARY, SCORES = "tokenizer.model", "vocab.txt", "tokenizer.vocab"
FILES = {"model_path": TOKENIZER, "vocab_path": VOCABULARY, "spe_tokenizer_vocab": SCORES}


def has_characters(nemo: Section) -> bool:
    return "BPE" not in nemo.get("target") and not nemo.get("target").endswith(CANARY)


def read_tokenizer(nemo: Section, read: Callable[[str], SentencePieceTokenizer]) -> NemoTokenizer:
    """`read` gives the SentencePiece model in a member of the archive."""
    if has_characters(nemo):
        return SentencePieceTokenizer.of_characters(alphabet(nemo))
    section = nemo.section("tokenizer")
    kind, is_canary = section.one_of("type", "bpe", "agg"), nemo.get("target").endswith(CANARY)
    if is_canary:  # only these classes take the end and the padding from Canary's tokens
        custom = Section(section.get("custom_tokenizer") or {}, "tokenizer.custom_tokenizer.")
        if custom.get("_target_") != CANARY_TOKENIZERS[kind]:
            custom.refuse("_target_", CANARY_TOKENIZERS[kind])
    else:
        section.one_of("custom_tokenizer", None)
    if kind == "bpe":
        return read(member(section))
    languages = section.section("langs")
    names = [*languages.values]
    if not all(isinstance(name, str) for name in names) or not set(names) - {SPECIAL}:
        section.refuse("langs", "a tokenizer for each language, under the language's code")
    if is_canary and SPECIAL not in names:
        languages.refuse(SPECIAL, "a Canary with a tokenizer of special tokens")
    members = {name: member(languages.section(name)) for name in names}
    if len(set(members.values())) < len(members):  # or a small file could claim any size
        section.refuse("langs", "a model_path of its own for each language")
    return AggregateTokenizer({name: read(path) for name, path in members.items()})


def member(section: Section) -> str:
    section.only(type=("bpe",), special_tokens=(None, {}))
    path = section.get("model_path", kind=str | None) or "tokenizer.model"
    return posixpath.basename(path.removeprefix("nemo:"))


def alphabet(nemo: Section) -> list[str]:
    head = nemo.section("joint" if "RNNT" in nemo.get("target") else "decoder")
    owner, key = (head, "vocabulary") if head.values.get("vocabulary") else (nemo, "labels")
    characters = owner.get(key, kind=list[str])
    if {len(label) for label in characters} != {1} or len(set(characters)) < len(characters):
        owner.refuse(key, "different single characters")
    return characters


def tokenizer_config(tokenizer: Tokenizer, *, is_canary: bool) -> Config:
    """The section `tokenizer`, which names the `tokenizer_members`."""

    def section(prefix: str) -> Config:
        return {"dir": ".", "type": "bpe"} | {key: f"nemo:{prefix}{x}" for key, x in FILES.items()}

    config = section("")
    if isinstance(tokenizer, AggregateTokenizer):
        languages = {name: section(f"{number}_") for number, name in enumerate(tokenizer.parts)}
        config = {"dir": None, "type": "agg", "langs": languages}
    if is_canary:
        config["custom_tokenizer"] = {"_target_": CANARY_TOKENIZERS[config["type"]]}
    return config


def tokenizer_members(tokenizer: Tokenizer) -> dict[str, bytes]:
    """A part's files are numbered, since its name may be anything."""
    if isinstance(tokenizer, AggregateTokenizer):
        return {
            f"{number}_{name}": content
            for number, part in enumerate(tokenizer.parts.values())
            for name, content in tokenizer_members(part).items()
        }
    pieces = as_sentencepiece(tokenizer).proto().pieces
    return {
        TOKENIZER: tokenizer.serialized,
        # NeMo takes the ids from the tokenizer, and only requires these two lists to exist.
        VOCABULARY: "".join(f"{x.piece}\n" for x in pieces).encode(),
        SCORES: "".join(f"{x.piece}\t{x.score:g}\n" for x in pieces).encode(),
    }
