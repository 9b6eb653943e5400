"""The model that a new run starts from, and `asrkit.build`'s module and data."""

import logging
from dataclasses import asdict, replace
from typing import Any

import torch

from asrkit.checkpoint.build import build_model
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.config.features import is_precomputed, refuse_waveform_keys
from asrkit.config.given import Given
from asrkit.config.resume import with_later_keys
from asrkit.distributed.collectives import Ranks
from asrkit.distributed.device import named_device
from asrkit.errors import UserError
from asrkit.heads.base import WeightedTerms
from asrkit.settings import construct
from asrkit.training.config import DataConfig, RunConfig
from asrkit.training.corpora import Corpora
from asrkit.training.datamodule import SpeechDataModule
from asrkit.training.defaults.choosing import follow_corpus, log_choices
from asrkit.training.defaults.speech import Speech
from asrkit.training.finetune.adaptation import adapted_bundle, load_pretrained
from asrkit.training.module import SpeechModule
from asrkit.training.stored_features import check_corpora, estimate_statistics, with_format_of_data
from asrkit.training.targets.vocabulary import check_rows, new_vocabulary
from asrkit.training.validation.scoring import ValidationScoring

log = logging.getLogger(__name__)

ONLY_FOR_RUNS = ("run_dir", "trainer", "logger", "checkpoint", "monitor.stall", "finetune.interp")
# With these, the module and the data leave all such choices to the user's Trainer.
NO_LIMITS = {"precision": 32, "limit_train_batches": None, "limit_val_batches": None}
NO_LIMITS |= {"overfit_batches": 0, "fast_dev_run": False}


def open_corpora(config: dict[str, Any], start: ModelBundle | None) -> Corpora:
    """Of audio or of stored features, as the model to `start` from, or else the config, has it."""
    if features := bool(start.model.precomputed) if start else is_precomputed(config):
        refuse_waveform_keys(config["data"])
    return Corpora(construct(DataConfig, config["data"], "data"), features=features)


def initial_bundle(
    config: RunConfig, corpora: Corpora, ranks: Ranks, pretrained: ModelBundle | None
) -> ModelBundle:
    if pretrained:
        bundle = adapted_bundle(pretrained, config, corpora, ranks)
    else:
        vocabulary = ranks.broadcast(lambda: new_vocabulary(config, corpora))
        tokenizer, sections = vocabulary.tokenizer, vocabulary.applied_to(config.model)
        torch.manual_seed(config.seed)
        model = build_model(sections, len(tokenizer), trust_code=True)  # the user's own config
        bundle = ModelBundle(model, tokenizer, sections, corpora.longest)
    check_corpora(corpora, bundle.model)
    check_rows(bundle, config, corpora)
    estimate_statistics(corpora, bundle.model)
    return bundle


def for_users_trainer(raw: dict[str, Any]) -> RunConfig:
    data, trainer = raw["data"] | {"val": raw["data"]["val"] or []}, raw["trainer"] | NO_LIMITS
    return RunConfig.parse(raw | {"run_dir": ".", "data": data, "trainer": trainer})


def build_for_users_trainer(
    raw: dict[str, Any], given: Given, written: set[str], loss_terms: WeightedTerms | None
) -> tuple[SpeechModule, SpeechDataModule]:
    if unused := sorted(key for key in written if key.startswith(ONLY_FOR_RUNS)):
        log.warning(
            f"asrkit.build leaves these to your Trainer, and ignores them: {', '.join(unused)}."
        )
    raw = with_later_keys(raw)
    config = for_users_trainer(raw)
    if config.data.batch_duration == "auto":
        raise UserError("data.batch_duration=auto needs asrkit.train. Here, give it in seconds.")
    pretrained = load_pretrained(config) if config.finetune else None
    corpora = open_corpora(raw | {"data": asdict(config.data)}, pretrained)
    scoring = ValidationScoring(config.scoring)
    given = replace(given, keys=[*given.keys, "trainer"])  # the user's Trainer has the length
    device = named_device("auto", warns=False)
    raw = with_format_of_data(raw, corpora, written)
    raw, choices, _ = follow_corpus(raw, given, Speech.of(corpora, pretrained), device)
    log_choices(choices)
    config = for_users_trainer(raw)
    with torch.random.fork_rng(devices=[]):
        bundle = initial_bundle(config, corpora, Ranks(), pretrained)
        module = SpeechModule(bundle, config, scoring, loss_terms)
    if module.prompter.format:
        scoring.match_targets(module.prompter, corpora.sample_rows(), corpora.val)
    scoring.choose(corpora.target_style(bundle.tokenizer), corpora.reference_styles(), {})
    module.save_hyperparameters({key: x for key, x in raw.items() if key not in ONLY_FOR_RUNS})
    return module, SpeechDataModule(config, corpora, bundle)
