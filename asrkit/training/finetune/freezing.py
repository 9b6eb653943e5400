"""Which parameters a fine-tuning run trains, and from which step."""

import torch
from torch import nn

from asrkit.errors import UserError
from asrkit.nn.dispatch import is_plain_linear
from asrkit.nn.lora import FrozenLinear, LoraLinear, lora_layers
from asrkit.nn.model import SpeechModel
from asrkit.training.config import FinetuneConfig
from asrkit.training.finetune.patterns import matching
from asrkit.training.optim.optimizers import is_hidden_layer


class Freezing:
    """DDP and the optimiser take only what needs a gradient when they are made.

    So what is frozen for good is frozen at once, and what will thaw only as training starts.
    """

    def __init__(self, model: SpeechModel, config: FinetuneConfig, seed: int) -> None:
        self.model = model
        self.thaw_step = config.unfreeze_at_step
        chosen = matching(config.freeze, dict(model.named_parameters()), "finetune.freeze")
        if config.freeze_batch_norm:
            freeze_batch_norms(model, matching(config.reset, model.state_dict(), "finetune.reset"))
        if config.lora_rank:
            model.encoder.requires_grad_(False)
            torch.manual_seed(seed)
            add_lora(model, config, config.lora_rank)
            adapted = [name for name in lora_layers(model) if f"{name}.weight" in chosen]
            chosen |= {f"{name}.{part}" for name in adapted for part in ("up", "down")}
        self.frozen = [
            p for name, p in model.named_parameters() if name in chosen and p.requires_grad
        ]
        if len(self.frozen) == sum(p.requires_grad for p in model.parameters()):
            raise UserError("finetune.freeze leaves nothing to train. Freeze less.")
        if self.thaw_step is None:
            self.set_frozen(True)
        if config.encoder_lr_factor != 1 and not trains(model.encoder):
            raise UserError("finetune.encoder_lr_factor has no effect on a frozen encoder.")
        self.is_frozen: bool | None = None

    def reset(self) -> None:
        """Make ready for another optimiser."""
        self.set_frozen(self.thaw_step is None)
        self.is_frozen = None

    def update(self, step: int) -> None:
        is_frozen = self.thaw_step is None or step < self.thaw_step
        if is_frozen != self.is_frozen:
            self.set_frozen(is_frozen)
            self.is_frozen = is_frozen

    def set_frozen(self, is_frozen: bool) -> None:
        for parameter in self.frozen:
            parameter.requires_grad_(not is_frozen)
        set_modes(self.model)


def trains(part: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in part.parameters())


def set_modes(model: SpeechModel) -> None:
    """A frozen batch norm keeps its statistics, and a wholly frozen encoder drops nothing out."""
    model.encoder.train(trains(model.encoder))
    for norm in batch_norms(model).values():
        norm.train(trains(norm))


def batch_norms(model: SpeechModel) -> dict[str, nn.Module]:
    parts = model.named_modules()
    return {name: x for name, x in parts if getattr(x, "running_var", None) is not None}


def freeze_batch_norms(model: SpeechModel, reset: set[str]) -> None:
    """Their statistics would follow the last few batches, and lose the old kind of speech."""
    for name, norm in batch_norms(model).items():
        if f"{name}.running_var" not in reset:
            norm.requires_grad_(False)


def add_lora(model: SpeechModel, config: FinetuneConfig, rank: int) -> None:
    # The fused losses read the weights of a head's other layers, and would miss an adapter.
    layers = {name: x for name, x in linear_layers(model).items() if is_hidden_layer(name)}
    for name in sorted(matching(config.lora_layers, layers, "finetune.lora_layers")):
        layers[name].requires_grad_(False)
        adapted = LoraLinear(layers[name], rank, config.lora_alpha or 2 * rank)
        model.set_submodule(name, adapted.to(model.device))


def cast_frozen_weights(model: SpeechModel, dtype: torch.dtype) -> None:
    """Hold the encoder's frozen matrices in autocast's type, which changes no result."""
    if dtype == torch.float32:
        return
    for name, layer in linear_layers(model).items():
        if name.startswith("encoder.") and not layer.weight.requires_grad:
            model.set_submodule(name, FrozenLinear(layer))
    for part in model.modules():
        if isinstance(part, FrozenLinear):
            part.cast_weight(dtype)


def linear_layers(model: SpeechModel) -> dict[str, nn.Linear]:
    return {name: part for name, part in model.named_modules() if is_plain_linear(part)}


def changing_names(model: nn.Module) -> list[str]:
    """Of the tensors in its state that training may change. Call it before the first step."""
    parameters = model.named_parameters(remove_duplicate=False)
    frozen = {name for name, parameter in parameters if not parameter.requires_grad}
    return [name for name in model.state_dict() if name not in frozen]
