"""Checkpoint averaging: the mean of several models' weights often beats the best of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

from torch import Tensor

from asrkit.checkpoint.build import only_affects_training, with_defaults
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import ModelBundle, longest_of
from asrkit.checkpoint.run_checkpoint import DamagedCheckpoint, read_content, unpack
from asrkit.checkpoint.run_models import LAST_CHECKPOINT, ranked_files, top_file
from asrkit.checkpoint.vocabulary import piece_keys, weights_for
from asrkit.errors import UserError
from asrkit.settings import flatten
from asrkit.text.lexicon import Lexicon

# What fine-tuning may change beside the weights. The result has the values of one of the models.
MAY_DIFFER = (
    *("prompt.defaults", "prompt.source_langs", "prompt.target_langs", "prompt.takes_context"),
    ".max_beam_delta",
)


def best_of_run(run_dir: Path, count: int | None, *, trust_code: bool) -> list[Path]:
    """The `count` best models in the run's `top` folder, or all of them."""
    if not (checkpoint := run_dir / LAST_CHECKPOINT).is_file():
        raise UserError(
            f"{run_dir}: only its {LAST_CHECKPOINT} ranks its models. Name their files."
        )
    try:
        saved = unpack(read_content(checkpoint), checkpoint, trust_code=trust_code)
    except DamagedCheckpoint as error:
        raise UserError(f"{error} Only it ranks the run's models. Name their files.") from error
    files = ranked_files(run_dir, saved.training)
    # A fine-tuning run's step 0 is the pretrained model, whose parts may differ from later ones'.
    pretrained = top_file(run_dir, 0)
    if pretrained in files and (
        flatten(saved.training["config"]).get("finetune.reset")
        or difference(load_bundle(pretrained, trust_code=trust_code), saved.bundle)
    ):
        files.remove(pretrained)
    if len(files) < (count or 1):
        raise UserError(
            f"{pretrained.parent} has {len(files)} of the run's models. Ask for fewer with "
            "--best, or train with a higher checkpoint.keep_best."
        )
    return files[:count]


def average(
    models: Sequence[str | Path], *, trust_code: bool, weights: Sequence[float] | None = None
) -> ModelBundle:
    """The weighted mean of `models`, as a running mean that holds two of them at a time.

    `weights` are above 0, one for each model. Only their ratios matter.
    """
    weights = weights or [1.0] * len(models)
    mean, total = load_bundle(models[0], trust_code=trust_code), weights[0]
    for model, weight in zip(models[1:], weights[1:], strict=True):
        other = load_bundle(model, trust_code=trust_code)
        total += weight
        fraction = weight / total
        if extent(other) > extent(mean):  # the larger vocabulary is the result's
            mean, other, fraction = other, mean, 1 - fraction
        if cause := difference(mean, other, may_extend=True):
            raise UserError(
                f"{models[0]} and {model} cannot be averaged: they differ in {cause}. Give models "
                "of one run, or fine-tuned from one model."
            )
        move_towards(mean.model.state_dict(), weights_for(other, mean.tokenizer), fraction)
        longest = longest_of(mean.longest_training_utterance, other.longest_training_utterance)
        mean = replace(mean, longest_training_utterance=longest, base=mean.base or other.base)
        del other
    return replace(mean, step=None, interpolation=None, path=None)


def extent(bundle: ModelBundle) -> tuple[int, int]:
    """What `vocabulary=extend` adds to: the pieces, and the languages of a language prompt."""
    return len(bundle.tokenizer), len(bundle.config.get("prompt", {}).get("languages", ()))


def move_towards(state: Mapping[str, Tensor], other: Mapping[str, Tensor], fraction: float) -> None:
    """Interpolate `state` in place. Counters, and tensors that `other` lacks, stay as they are."""
    for name, tensor in state.items():
        if tensor.is_floating_point() and name in other:
            tensor.lerp_(other[name].to(tensor.device), fraction)


def difference(first: ModelBundle, second: ModelBundle, *, may_extend: bool = False) -> str | None:
    """What keeps two models from being averaged. `may_extend` allows `first` extra pieces."""
    pieces, others = piece_keys(first.tokenizer), piece_keys(second.tokenizer)
    sizes = Counter(part for part, _ in others)
    by_part = groupby(pieces, lambda key: key[0])
    shared = [key for part, own in by_part for key in islice(own, sizes[part])]
    if (shared if may_extend else pieces) != others:
        return "their tokenizers"
    if len({x.tokenizer.source for x in (first, second) if isinstance(x.tokenizer, Lexicon)}) > 1:
        return "their lexicons"
    one, other = (flatten(with_defaults(bundle.config)) for bundle in (first, second))
    keys = sorted(key for key in one | other if one.get(key) != other.get(key))
    if may_extend:
        keys = [key for key in keys if not any(part in key for part in MAY_DIFFER)]
        keys = [key for key in keys if key in other or not key.startswith("prompt.languages.")]
    return next((f"model.{key}" for key in keys if not only_affects_training(key)), None)
