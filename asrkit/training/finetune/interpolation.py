"""Mix a fine-tuned model's weights with its base's, against forgetting (WiSE-FT)."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from asrkit.checkpoint.average import move_towards
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.checkpoint.vocabulary import weights_for
from asrkit.errors import Preempted, UserError
from asrkit.nn.lora import lora_layers
from asrkit.training.callbacks.best_models import BestModels, Tried
from asrkit.training.config import RunConfig
from asrkit.training.datamodule import SpeechDataModule
from asrkit.training.finetune.adaptation import load_pretrained
from asrkit.training.module import SpeechModule
from asrkit.training.validation.standalone import validate

log = logging.getLogger(__name__)


def try_interpolations(
    module: SpeechModule, data: SpeechDataModule, best: BestModels, device: torch.device
) -> None:
    """Mix the last model with the pretrained one. Each mix is scored once and competes for best."""
    config, ranks, step = module.config, module.ranks, module.global_step
    done = {entry["weight"] for entry in best.interpolations if entry["step"] == step}
    weights = [weight for weight in config.interpolation_weights if weight not in done]
    if not (weights and step and best.validations.last_step == step):
        return
    obstacle = None
    with ranks.no_timeout():
        try:
            interpolator = Interpolator(module.eval_bundle, module.changing, config)
        except UserError as error:
            obstacle = str(error)
    if obstacles := [text for text in ranks.gather(obstacle) if text]:
        log.warning(f"No interpolation with the pretrained model is tried: {obstacles[0]}")
        return
    log.info("Interpolating between the pretrained model (weight 0) and the last one (weight 1)")
    module.eval_bundle.model.to(device)  # Lightning has moved the model to the CPU
    tried: Tried = {}
    normalizer = module.scoring.normalizer
    for weight in weights:
        if any(ranks.gather(bool(ranks.stop.received))):
            break
        with interpolator.at(weight) as bundle:
            tried[weight] = validate(bundle, data, device, normalizer, module.prompter.given)
        module.log_validation(tried[weight], f"Step {step} at weight {weight:g}", None)
    with ranks.no_timeout():
        best.save_interpolations(step, tried, interpolator.at)
    if len(tried) < len(weights):
        raise Preempted


class Interpolator:
    """Interpolates in place, and reads only those of the base's tensors that have trained.

    A head that the base lacks stays as it was trained. Whatever rules it out is a `UserError`.
    """

    def __init__(self, tuned: ModelBundle, changing: Collection[str], config: RunConfig) -> None:
        assert config.finetune is not None
        if config.vocabulary == "replace":
            raise UserError("after vocabulary=replace, the two write different tokens.")
        if config.finetune.reset:
            raise UserError("what finetune.reset names has nothing in common with its old weights.")
        base = load_pretrained(config)
        shapes = {name: x.shape for name, x in tuned.model.state_dict().items()}
        start = weights_for(base, tuned.tokenizer)
        if any(shapes.get(name) != x.shape for name, x in start.items()):
            raise UserError(
                f"{config.finetune.model} is no longer the model that the run began with."
            )
        self.tuned = tuned
        self.start = {name: start[name] for name in changing if name in start}

    @contextmanager
    def at(self, weight: float) -> Iterator[ModelBundle]:
        """`weight` is the fine-tuned model's, and the base has the rest."""
        state = self.tuned.model.state_dict()
        trained = {name: state[name].to("cpu", copy=True) for name in self.start}
        scales = {layer: layer.scale for layer in lora_layers(self.tuned.model).values()}
        try:
            move_towards(state, self.start, 1 - weight)
            for layer, scale in scales.items():
                layer.scale = weight * scale
            yield replace(self.tuned, interpolation=weight)
        finally:
            for name, tensor in trained.items():
                state[name].copy_(tensor)
            for layer, scale in scales.items():
                layer.scale = scale
