"""The model that a new run starts from, and `asrkit.build`'s module and data."""

import logging
from typing import Any

import torch

from asrkit.checkpoint.build import build_model
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.config.resume import with_later_keys
from asrkit.distributed.collectives import Ranks
from asrkit.errors import UserError
from asrkit.heads.base import WeightedTerms
from asrkit.training.config import RunConfig
from asrkit.training.corpora import Corpora
from asrkit.training.datamodule import SpeechDataModule
from asrkit.training.finetune.adaptation import adapted_bundle, load_pretrained
from asrkit.training.module import SpeechModule
from asrkit.training.validation.scoring import ValidationScoring

log = logging.getLogger(__name__)

ONLY_FOR_RUNS = ("run_dir", "trainer", "logger", "checkpoint", "monitor.stall", "finetune.interp")
# With these, the module and the data leave all such choices to the user's Trainer.
NO_LIMITS = {"precision": 32, "limit_train_batches": None, "limit_val_batches": None}
NO_LIMITS |= {"overfit_batches": 0, "fast_dev_run": False}


def initial_bundle(
    config: RunConfig, corpora: Corpora, ranks: Ranks, pretrained: ModelBundle | None
) -> ModelBundle:
    if pretrained:
        return adapted_bundle(pretrained, config, corpora, ranks)
    tokenizer = ranks.broadcast(lambda: corpora.new_tokenizer(config.tokenizer))
    torch.manual_seed(config.seed)
    model = build_model(config.model, len(tokenizer), trust_code=True)  # the user's own config
    return ModelBundle(model, tokenizer, config.model, corpora.longest)


def build_for_users_trainer(
    raw: dict[str, Any], given: set[str], loss_terms: WeightedTerms | None
) -> tuple[SpeechModule, SpeechDataModule]:
    if unused := sorted(key for key in given if key.startswith(ONLY_FOR_RUNS)):
        log.warning(
            f"asrkit.build leaves these to your Trainer, and ignores them: {', '.join(unused)}."
        )
    raw = with_later_keys(raw)
    data = raw["data"] | {"val": raw["data"]["val"] or []}
    config = RunConfig.parse(
        raw | {"run_dir": ".", "data": data, "trainer": raw["trainer"] | NO_LIMITS}
    )
    if config.data.batch_duration == "auto":
        raise UserError("data.batch_duration=auto needs asrkit.train. Here, give it in seconds.")
    pretrained = load_pretrained(config) if config.finetune else None
    corpora, scoring = Corpora(config.data), ValidationScoring(config.scoring)
    scoring.choose(corpora.target_style(), corpora.reference_styles(), {})
    with torch.random.fork_rng(devices=[]):
        bundle = initial_bundle(config, corpora, Ranks(), pretrained)
        module = SpeechModule(bundle, config, scoring, loss_terms)
    module.save_hyperparameters({key: x for key, x in raw.items() if key not in ONLY_FOR_RUNS})
    return module, SpeechDataModule(config, corpora, bundle)
