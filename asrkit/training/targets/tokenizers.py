"""A run's tokenizer: a new one, or a pretrained model's, kept or extended."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from asrkit.checkpoint.vocabulary import piece_keys
from asrkit.config.composition import defaults
from asrkit.data.records import Utterance
from asrkit.errors import UserError
from asrkit.text.aggregate import SPECIAL, AggregateTokenizer
from asrkit.text.coverage import check_coverage
from asrkit.text.extension import extend, with_tags
from asrkit.text.lexicon import Lexicon
from asrkit.text.prompts.fields import language_field, prompt_fields
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.text.tags import tags_to_learn
from asrkit.text.tokenizer import Tokenizer, as_sentencepiece
from asrkit.training.config import FinetuneConfig, TokenizerConfig
from asrkit.training.targets.lexicon import for_training, new_lexicon

log = logging.getLogger(__name__)

Rows = Sequence[Utterance]
LIMIT_KEY = "finetune.max_unknown_share"
OTHER_LEXICON = "vocabulary=replace and a tokenizer.lexicon"


def new_tokenizer(config: TokenizerConfig, rows: Rows, given: Mapping[str, str]) -> Tokenizer:
    if config.lexicon is not None:
        return new_lexicon(config, [row.text for row in rows])
    if not config.aggregate:
        return new_sentencepiece(config, [row.text for row in rows])
    texts = texts_by_part(rows, given, None, may_add=True)
    return AggregateTokenizer({name: new_sentencepiece(config, own) for name, own in texts.items()})


def new_sentencepiece(config: TokenizerConfig, texts: Sequence[str]) -> SentencePieceTokenizer:
    if config.path is None:
        tokenizer = SentencePieceTokenizer.train(
            texts, kind=config.kind, size=config.size, pieces=config.pieces
        )
    else:
        tokenizer = SentencePieceTokenizer.from_file(Path(config.path))
        # Only the tags that it would spell are added: its author may have left out the others.
        tags = [tag for tag in tags_to_learn(texts) if not tokenizer.lacks_tag(tag)]
        tokenizer = with_tags(tokenizer.for_targets(texts), tags)
    remedy = "Without tokenizer.path, the run trains a tokenizer that has them."
    limit = config.max_unknown_share, "tokenizer.max_unknown_share"
    check_coverage(tokenizer, texts, *limit, remedy)
    return tokenizer


def kept_tokenizer(
    old: Tokenizer, config: FinetuneConfig, rows: Rows, given: Mapping[str, str]
) -> Tokenizer:
    remedy = (
        "vocabulary=extend would add them, and keeps what the model knows; for another "
        "language, try vocabulary=replace."
    )
    limit, texts = (config.max_unknown_share, LIMIT_KEY), [row.text for row in rows]
    if isinstance(old, Lexicon):
        if config.max_unknown_share != defaults("finetune")["finetune"]["max_unknown_share"]:
            raise UserError(f"{LIMIT_KEY} has no effect on a model of phones. Leave it out.")
        return for_training(old, texts, "MODEL's lexicon", f"Give {OTHER_LEXICON} that has them")
    if isinstance(old, AggregateTokenizer):
        for name, own in texts_by_part(rows, given, old, may_add=False).items():
            check_coverage(old.parts[name], [*map(old.without_special, own)], *limit, remedy)
    else:
        check_coverage(old, texts, *limit, remedy)
    if isinstance(old, SentencePieceTokenizer | AggregateTokenizer):
        return old.for_targets(texts)
    return old


def extended_tokenizer(
    old: Tokenizer, config: FinetuneConfig, rows: Rows, given: Mapping[str, str]
) -> Tokenizer:
    """An aggregate tokenizer gets a part for each new language."""

    def extended(part: Tokenizer | None, texts: Sequence[str]) -> SentencePieceTokenizer:
        if part is None:
            size = len(set().union(*texts)) + 1 + config.new_pieces
            return SentencePieceTokenizer.train(texts, kind="bpe", size=size)
        new = extend(part, texts, config.new_pieces)
        check_coverage(new, texts, config.max_unknown_share, LIMIT_KEY, "Use vocabulary=replace.")
        return new

    if isinstance(old, Lexicon):
        raise UserError(
            f"vocabulary=extend cannot guess new words' phones. Give {OTHER_LEXICON} with the old "
            "words and the new: the phones that the model knows keep their weights."
        )
    if not isinstance(old, AggregateTokenizer):
        return extended(old, [row.text for row in rows])
    texts = texts_by_part(rows, given, old, may_add=True)
    parts = {x: extended(old.parts.get(x), [*map(old.without_special, texts[x])]) for x in texts}
    attaches = old.for_targets([row.text for row in rows]).attaches_punctuation
    return AggregateTokenizer(old.parts | parts).attaching_punctuation(attaches)


def with_prompt_pieces(tokenizer: Tokenizer, pieces: Sequence[str]) -> Tokenizer:
    if set(pieces) <= set(tokenizer.pieces):
        return tokenizer
    if not isinstance(tokenizer, AggregateTokenizer):
        return with_tags(as_sentencepiece(tokenizer, "Choose vocabulary=replace"), pieces)
    if SPECIAL not in tokenizer.parts:
        return AggregateTokenizer.with_special_tokens(pieces, tokenizer.parts)
    special = with_tags(tokenizer.parts[SPECIAL], pieces)
    return AggregateTokenizer(tokenizer.parts | {SPECIAL: special})


def texts_by_part(
    rows: Rows, given: Mapping[str, str], old: AggregateTokenizer | None, *, may_add: bool
) -> dict[str, list[str]]:
    """The texts of `rows` by the part of an aggregate tokenizer that is to write them."""
    texts = defaultdict(list)
    for row in rows:
        fields = {**given, **prompt_fields(row.fields)}
        name = fields.get("target_lang") or language_field(row.fields)
        if name is None or name == SPECIAL:
            raise UserError(
                f"{row.origin}: it names no language, and an aggregate tokenizer has a part for "
                "each. Give the row a lang, such as en."
            )
        try:
            name = old.part_name(name) if old else name
        except UserError as error:
            if not may_add:
                raise UserError(f"{row.origin}: {error}") from None
        texts[name].append(row.text)
    return dict(texts)


def log_changes(old: Tokenizer, new: Tokenizer) -> None:
    kept = len(set(piece_keys(old)) & set(piece_keys(new)))
    log.info(f"Vocabulary {kept:,} of {len(old):,} pieces kept, {len(new) - kept:,} new")
