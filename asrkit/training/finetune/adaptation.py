"""Make a pretrained model ready for a run: its vocabulary, heads and regularisers."""

import copy
import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from asrkit.checkpoint.build import (
    build_meta_model,
    build_model,
    names_foreign_class,
    only_affects_training,
)
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import ModelBundle, longest_of
from asrkit.checkpoint.vocabulary import piece_keys, weights_for
from asrkit.config.features import FRONT_END, refuse_other_front_end
from asrkit.distributed.collectives import Ranks
from asrkit.errors import UserError
from asrkit.heads import HEADS, token_tables
from asrkit.settings import flatten
from asrkit.training.config import FinetuneConfig, RunConfig
from asrkit.training.corpora import Corpora
from asrkit.training.finetune.patterns import matching
from asrkit.training.targets.vocabulary import adapted_vocabulary

log = logging.getLogger(__name__)

NO_MASKS = {"_target_": "asrkit.nn.SpecAugment", "frequency_masks": 0, "time_masks": 0}


def load_pretrained(config: RunConfig) -> ModelBundle:
    assert config.finetune is not None
    bundle = load_bundle(config.finetune.model, trust_code=config.finetune.trust_code)
    keys = flatten({"model": config.model})
    refuse_other_front_end(keys.get(FRONT_END), bundle.config)
    if bundle.model.precomputed and keys.get("model.features.dither") is not None:
        raise UserError("model.features.dither has no effect on stored features. Leave it out.")
    return bundle


def adapted_bundle(
    source: ModelBundle, config: RunConfig, corpora: Corpora, ranks: Ranks
) -> ModelBundle:
    """`source` with the run's vocabulary, heads and regularisers. The two share their memory."""
    finetune = config.finetune
    assert finetune is not None
    model_config = with_overrides(with_head(source, finetune), config.model)
    vocabulary = ranks.broadcast(lambda: adapted_vocabulary(source, model_config, config, corpora))
    tokenizer, model_config = vocabulary.tokenizer, vocabulary.applied_to(model_config)
    if source.trained_with:
        log.warning(
            f"The model was trained with {', '.join(source.trained_with)}, which this run does "
            "not take over."
        )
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
    if resized := [name for name in weights if weights[name].shape != fresh[name].shape]:
        raise UserError(
            f"asrkit cannot give {resized[0]} another vocabulary; it knows "
            f"{', '.join(token_tables())}. Add it to finetune.reset, or use vocabulary=keep."
        )
    if not is_foreign and (missing := fresh.keys() - weights.keys()):
        fresh = random_weights(model_config, len(tokenizer), missing)
    model.load_state_dict(fresh | weights, assign=True)
    longest = longest_of(corpora.longest, source.longest_training_utterance)
    known = set(piece_keys(source.tokenizer))
    new = [number for number, key in enumerate(piece_keys(tokenizer)) if key not in known]
    bundle = ModelBundle(model, tokenizer, model_config, longest, base=source.base, new_tokens=new)
    return replace(bundle, default_head=source.default_head)


def random_weights(config: dict[str, Any], size: int, names: set[str]) -> dict[str, Tensor]:
    """The named tensors of a new model, for which no more blocks are built than hold them."""
    blocks = [int(name.split(".")[2]) for name in names if name.startswith("encoder.blocks.")]
    encoder = config["encoder"] | {"layers": max(blocks, default=0) + 1}
    state = build_model(config | {"encoder": encoder}, size, trust_code=False).state_dict()
    return {name: state[name] for name in names}


def with_head(source: ModelBundle, finetune: FinetuneConfig) -> dict[str, Any]:
    config = copy.deepcopy(source.config)
    if finetune.add_head in source.model.heads:
        raise UserError(
            f"finetune.add_head: the model has a {finetune.add_head} head already. To start it "
            f"afresh, pass finetune.reset=[{finetune.add_head}]."
        )
    if name := finetune.add_head:
        config[name] = HEADS[name].new_section(source.model.width)
    return config


def with_overrides(config: dict[str, Any], overrides: Any) -> dict[str, Any]:
    if not isinstance(overrides, dict):
        raise UserError("model is a group of keys here. Give MODEL straight after `finetune`.")
    if overrides.get("augment", {}) is None:
        config["augment"] = None
    for key, value in flatten(overrides).items():
        if (value is None and ("." in key or key == "augment")) or f"model.{key}" == FRONT_END:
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
