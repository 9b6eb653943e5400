"""The model that a new run starts from: a fresh one, or a pretrained one made ready."""

import copy
import logging
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asrkit.checkpoint.build import (
    build_meta_model,
    build_model,
    names_foreign_class,
    only_affects_training,
)
from asrkit.checkpoint.model_file import ModelBundle, longest_of
from asrkit.checkpoint.vocabulary import weights_for
from asrkit.distributed.collectives import Ranks
from asrkit.errors import UserError
from asrkit.heads import token_tables
from asrkit.settings import flatten
from asrkit.text.extension import extend
from asrkit.text.normalization import without_punctuation
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.text.tokenizer import Tokenizer
from asrkit.training.config import FinetuneConfig, RunConfig
from asrkit.training.corpora import Corpora
from asrkit.training.finetune.patterns import matching

log = logging.getLogger(__name__)

MOST_CHARACTERS_SHOWN = 30
WIDEST_NEW_TRANSDUCER = 640
NO_MASKS = {"_target_": "asrkit.nn.SpecAugment", "frequency_masks": 0, "time_masks": 0}


def fresh_bundle(config: RunConfig, corpora: Corpora, ranks: Ranks) -> ModelBundle:
    tokenizer = SentencePieceTokenizer(
        ranks.broadcast(lambda: new_tokenizer(config, corpora).serialized)
    )
    torch.manual_seed(config.seed)
    model = build_model(config.model, len(tokenizer), trust_code=True)  # the user's own config
    return ModelBundle(model, tokenizer, config.model, corpora.longest)


def new_tokenizer(config: RunConfig, corpora: Corpora) -> SentencePieceTokenizer:
    if (asked := config.tokenizer).path is not None:
        return SentencePieceTokenizer.from_file(Path(asked.path))
    texts = corpora.sample_texts()
    return SentencePieceTokenizer.train(
        texts, kind=asked.kind, size=asked.size, pieces=asked.pieces
    )


def adapted_bundle(
    source: ModelBundle, config: RunConfig, corpora: Corpora, ranks: Ranks
) -> ModelBundle:
    """`source` with the run's vocabulary, heads and regularisers. The two share their memory."""
    finetune = config.finetune
    assert finetune is not None
    tokenizer = ranks.broadcast(lambda: adapted_tokenizer(source.tokenizer, config, corpora))
    if source.trained_with:
        log.warning(
            f"The model was trained with {', '.join(source.trained_with)}, which this run does "
            "not take over."
        )
    model_config = with_overrides(with_head(source, finetune), config.model)
    torch.manual_seed(config.seed)
    # Other people's classes may hold tensors that are not stored, so they need a real model.
    if is_foreign := names_foreign_class(model_config):
        model = build_model(model_config, len(tokenizer), trust_code=finetune.trust_code)
    else:
        model = build_meta_model(model_config, len(tokenizer))
    weights = weights_for(source, tokenizer)
    fresh = model.state_dict()
    for name in matching(finetune.reset, fresh, "finetune.reset"):
        weights.pop(name, None)
    for name in (name for name in weights if weights[name].shape != fresh[name].shape):
        raise UserError(
            f"asrkit cannot give {name} another vocabulary; it knows {', '.join(token_tables())}. "
            "Add it to finetune.reset, or use vocabulary=keep."
        )
    if not is_foreign and (missing := fresh.keys() - weights.keys()):
        fresh = random_weights(model_config, len(tokenizer), missing)
    model.load_state_dict(fresh | weights, assign=True)
    longest = longest_of(corpora.longest, source.longest_training_utterance)
    return ModelBundle(model, tokenizer, model_config, longest, base=source.base)


def random_weights(config: dict[str, Any], size: int, names: set[str]) -> dict[str, Tensor]:
    """The named tensors of a new model, for which no more blocks are built than hold them."""
    blocks = [int(name.split(".")[2]) for name in names if name.startswith("encoder.blocks.")]
    encoder = config["encoder"] | {"layers": max(blocks, default=0) + 1}
    state = build_model(config | {"encoder": encoder}, size, trust_code=False).state_dict()
    return {name: state[name] for name in names}


def adapted_tokenizer(old: Tokenizer, config: RunConfig, corpora: Corpora) -> Tokenizer:
    assert config.finetune is not None
    if config.vocabulary == "keep":
        refuse_unwritable_text(old, corpora, config.finetune.max_unknown_share)
        return old
    if config.vocabulary == "extend":
        new: Tokenizer = extend(old, corpora.sample_texts(), config.finetune.new_pieces)
    else:
        new = new_tokenizer(config, corpora)
    kept = len(set(old.pieces) & set(new.pieces))
    log.info(f"Vocabulary {kept:,} of {len(old):,} pieces kept, {len(new) - kept:,} new")
    return new


def refuse_unwritable_text(tokenizer: Tokenizer, corpora: Corpora, limit: float) -> None:
    texts = corpora.sample_texts()

    def share_of(lacking: Counter[str]) -> float:
        return lacking.total() / sum(map(len, texts))

    # A text may be writable in whole pieces although its characters alone are not.
    lacking = set(filter(tokenizer.lacks, set().union(*texts)))
    unknown: Counter[str] = Counter()
    for text in (text for text in texts if not lacking.isdisjoint(text)):
        unknown.update(tokenizer.unknown_characters(text))
    if share_of(unknown) <= limit:
        return
    in_lower_case = Counter(
        {c: n for c, n in unknown.items() if any(map(tokenizer.lacks, c.lower()))}
    )
    listed = ", ".join(f"{c!r} ({n:,})" for c, n in unknown.most_common(MOST_CHARACTERS_SHOWN))
    more = f", and {len(unknown) - MOST_CHARACTERS_SHOWN} more" * (
        len(unknown) > MOST_CHARACTERS_SHOWN
    )
    unmarked = Counter({c: n for c, n in in_lower_case.items() if without_punctuation(c).strip()})
    if share_of(in_lower_case) <= limit:
        remedy = (
            "Lower-casing the transcripts would mend it (data.normalize=[case]), and so would "
            "vocabulary=extend."
        )
    elif share_of(unmarked) <= limit:
        remedy = "data.normalize=[case,punctuation] would mend it, and so would vocabulary=extend."
    else:
        remedy = (
            "Lower-casing would not mend it. vocabulary=extend would, and keeps what the model "
            "knows; for another language, try vocabulary=replace."
        )
    raise UserError(
        f"The model cannot write {share_of(unknown):.1%} of the characters in data.train, which is "
        f"over finetune.max_unknown_share={limit:g}: {listed}{more}. {remedy}"
    )


def with_head(source: ModelBundle, finetune: FinetuneConfig) -> dict[str, Any]:
    config = copy.deepcopy(source.config)
    if finetune.add_head in source.model.heads:
        raise UserError(
            f"finetune.add_head: the model has a {finetune.add_head} head already. To start it "
            f"afresh, pass finetune.reset=[{finetune.add_head}]."
        )
    if finetune.add_head == "ctc":
        config["ctc"] = {"_target_": "asrkit.nn.CtcHead"}
    elif finetune.add_head == "transducer":
        sizes = {"dim": min(2 * source.model.width, WIDEST_NEW_TRANSDUCER), "dropout": 0.2}
        config["transducer"] = {
            "predictor": {"_target_": "asrkit.nn.LstmPredictor", **sizes},
            "joint": {"_target_": "asrkit.nn.Joint", **sizes},
        }
    return config


def with_overrides(config: dict[str, Any], overrides: Any) -> dict[str, Any]:
    if not isinstance(overrides, dict):
        raise UserError("model is a group of keys here. Give MODEL straight after `finetune`.")
    if overrides.get("augment", {}) is None:
        config["augment"] = None
    for key, value in flatten(overrides).items():
        if value is None and ("." in key or key == "augment"):
            continue
        *path, name = key.split(".")
        if not path or not only_affects_training(key):
            raise UserError(f"model.{key} cannot be set: the architecture comes from MODEL.")
        if path == ["augment"] and not config.get("augment"):
            config["augment"] = dict(NO_MASKS)
        section: Any = config
        for part in path:
            if not isinstance(section := section.get(part), dict):
                raise UserError(
                    f"model.{key} has no effect: the model has no {part}. Leave it out."
                )
        section[name] = value
    return config
