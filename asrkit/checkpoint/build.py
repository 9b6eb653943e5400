"""Build a model from its config, in which `_target_` names the class of each part."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import asrkit.nn
from asrkit.errors import UserError, did_you_mean, first_line
from asrkit.heads import HEADS
from asrkit.memory import free_memory, is_out_of_memory
from asrkit.nn.model import SpeechModel
from asrkit.settings import TARGET, construct, flatten, import_target
from asrkit.text.prompts.language import AUTO, LanguageFormat

ENCODER_SIZES = {"output_dim": "its states' size", "subsampling": "its input frames for each state"}
# A model file may be anyone's, so it can build only these. List no class with side effects.
SAFE = """LogMel PrecomputedFeatures SpecAugment ConformerEncoder CtcHead Joint LstmPredictor
StatelessPredictor AttentionDecoder LanguageConditioning"""
OWN_CLASSES = {f"asrkit.nn.{name}": getattr(asrkit.nn, name) for name in SAFE.split()}
# Arguments that format version 1 lacks. A file names them only if its model uses them.
VERSION_2_ARGUMENTS = {"chunk_contexts", "offline_share"}


def build_model(config: Any, vocabulary_size: int, *, trust_code: bool) -> SpeechModel:
    """Without `trust_code`, only `OWN_CLASSES` are built."""

    def part(section: Any, name: str, **sizes: int | None) -> Any:
        name = f"model.{name}"
        factory = find_class(section, name, trust_code)
        options = {key: value for key, value in section.items() if key != TARGET}
        build = partial(construct, factory, options, name, **sizes)
        if factory in OWN_CLASSES.values() and torch.get_default_device().type != "meta":
            refuse_too_large(build, name)
        return within_memory(build, name)

    def assemble(
        features: Any,
        encoder: Any,
        augment: Any = None,
        prompt: Any = None,
        conditioning: Any = None,
    ) -> SpeechModel:
        if not any(config.get(name) is not None for name in HEADS):
            raise ValueError(f"it has no head. Choose heads={'|'.join([*HEADS, 'hybrid'])}")
        features = part(features, "features")
        encoder = part(encoder, "encoder", input_dim=features.output_dim)
        for name, meaning in ENCODER_SIZES.items():
            if not isinstance(getattr(encoder, name, None), int):
                raise ValueError(f"its encoder has no whole number `{name}`. Set that to {meaning}")
        if augment is not None:
            augment = part(augment, "augment")
        heads: dict[str, Any] = dict.fromkeys(HEADS)
        for name, kind in HEADS.items():
            if config.get(name) is not None:
                heads[name] = kind.build(config[name], part, encoder.output_dim, vocabulary_size)
        if sizes := conditioning_sizes(config):
            conditioning = part(conditioning, "conditioning", dim=encoder.output_dim, **sizes)
        return SpeechModel(
            features=features,
            augment=augment,
            encoder=encoder,
            heads=heads,
            conditioning=conditioning,
        )

    if not isinstance(config, Mapping):
        raise UserError(f"model is a group of keys and cannot be {config!r}. Set model.KEY.")
    return construct(assemble, {key: x for key, x in config.items() if key not in HEADS}, "model")


def conditioning_sizes(config: Mapping[str, Any]) -> dict[str, int | None]:
    """What `model.conditioning` takes from `model.prompt`. Empty for a model without it."""
    prompt = config.get("prompt")
    is_language = isinstance(prompt, Mapping) and prompt.get("format") == "language"
    if is_language != (config.get("conditioning") is not None):
        raise ValueError("conditioning and prompt.format=language need each other")
    if not is_language:
        return {}
    for name, kind in HEADS.items():
        if kind.takes_prompt and config.get(name) is not None:
            raise ValueError(
                f"the {name} head cannot take this model's language prompt. Leave it out"
            )
    layout = construct(LanguageFormat, config["prompt"], "model.prompt", tokenizer=None)
    return {"size": layout.size, "auto": layout.languages.get(AUTO)}


def refuse_too_large(build: Callable[[], nn.Module], name: str) -> None:
    """Linux grants any tensor that fits by itself, and kills the process as they fill up."""
    with torch.device("meta"), _NoInitialisation():
        needed = sum(x.nbytes for x in within_memory(build, name).parameters())
    if needed > (free := free_memory()):
        cause = f"its weights take {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free"
        raise too_large(name, cause)


def within_memory(build: Callable[[], nn.Module], name: str) -> nn.Module:
    try:
        return build()
    except Exception as error:
        # torch has no class for a size beyond 64 bits.
        is_overflow = isinstance(error, OverflowError) or "overflow" in first_line(error).lower()
        if is_overflow or is_out_of_memory(error):
            raise too_large(name, first_line(error)) from error
        raise


def too_large(name: str, cause: str) -> UserError:
    return UserError(
        f"{name} does not fit in memory ({cause}). Make its sizes smaller, or ask for more memory."
    )


def build_meta_model(config: Any, vocabulary_size: int) -> SpeechModel:
    """A model of `OWN_CLASSES` on the meta device, where it takes no memory."""
    with torch.device("meta"), _NoInitialisation():
        return build_model(config, vocabulary_size, trust_code=False)


def model_with_weights(
    config: Any, vocabulary_size: int, weights: dict[str, Tensor], *, trust_code: bool
) -> SpeechModel:
    """The model takes the tensors out of `weights`, and copies only those of another type."""
    # On the meta device a config cannot claim more memory than the file's weights take. Classes
    # outside asrkit may hold tensors that are not stored, so they need a real model.
    if trust_code and names_foreign_class(config):
        model = build_model(config, vocabulary_size, trust_code=True)
    else:
        model = build_meta_model(config, vocabulary_size)
    expected = model.state_dict()
    for name in sorted(expected.keys() | weights.keys()):
        wanted, found = (tuple(x[name].shape) if name in x else None for x in (expected, weights))
        if wanted != found:
            raise ValueError(f"tensor {name} has shape {found}, and its config asks for {wanted}")
    state = {name: weights.pop(name).to(like.dtype).contiguous() for name, like in expected.items()}
    # A pickle may give two names one tensor, and training one would then change the other.
    seen = set()
    for name, tensor in state.items():
        if tensor.data_ptr() in seen:
            state[name] = tensor.clone()
        seen.add(tensor.data_ptr())
    model.load_state_dict(state, assign=True)
    return model


class _NoInitialisation(TorchFunctionMode):
    """Drawing numbers on the meta device imports torch's compiler, which takes two seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def find_class(section: Any, name: str, trust_code: bool) -> Any:
    target = section.get(TARGET) if isinstance(section, Mapping) else None
    if not isinstance(target, str):
        raise UserError(f"{name} names no class. Give it a {TARGET}.")
    if target in OWN_CLASSES:
        return OWN_CLASSES[target]
    if target.startswith("asrkit."):
        raise UserError(
            f"{name}: asrkit {asrkit.__version__} has no model part {target}."
            + did_you_mean(target, OWN_CLASSES)
        )
    if not trust_code:
        raise UserError(
            f"{name} names {target}, which is not part of asrkit, and building it runs its code. "
            "If you trust the file's author, pass --trust-code (in Python, trust_code=True)."
        )
    return import_target(target, name)


def names_foreign_class(config: Mapping[str, Any]) -> bool:
    return any(key.endswith(TARGET) and x not in OWN_CLASSES for key, x in flatten(config).items())


def with_defaults(config: Any) -> Any:
    """`config` with the defaults of asrkit's classes written out.

    A stored model then keeps its meaning even if a later release changes a default.
    """
    if not isinstance(config, Mapping):
        return config
    complete = {key: with_defaults(value) for key, value in config.items()}
    if config.get(TARGET) in OWN_CLASSES:
        unused = () if VERSION_2_ARGUMENTS & config.keys() else VERSION_2_ARGUMENTS
        for parameter in inspect.signature(OWN_CLASSES[config[TARGET]]).parameters.values():
            if parameter.default is not parameter.empty and parameter.name not in unused:
                complete.setdefault(parameter.name, parameter.default)
    return complete


def only_affects_training(key: str) -> bool:
    """Whether this dotted key of the model's config leaves inference unchanged."""
    regularizers = "dropout", "features.dither", "stochastic_depth", "auto_share", "offline_share"
    return key.partition(".")[0] == "augment" or key.endswith(regularizers)
