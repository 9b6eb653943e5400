"""The few lines that a run prints when it starts and when it ends."""

import logging

import numpy as np
import torch

from asrkit.losses.transducer.backend import select_backend
from asrkit.text.tokenizer import Tokenizer
from asrkit.training.callbacks.checkpoint import Saving
from asrkit.training.config import RunConfig
from asrkit.training.corpora import Corpora, describe_counts
from asrkit.training.measure import Measure
from asrkit.training.module import SpeechTraining

log = logging.getLogger(__name__)

CROWDED_SHARE = 0.05


def log_start(
    config: RunConfig, corpora: Corpora, module: SpeechTraining, device: torch.device
) -> None:
    model, schedule, tokenizer = module.model, module.schedule, module.bundle.tokenizer
    log_data(corpora)
    sets = [f"{name} ({hours(corpus.durations.sum())})" for name, corpus in corpora.val.items()]
    log.info(f"Validation {', '.join(sets)}")
    if normalizer := module.data.measure.asked:
        steps = [*normalizer.names, *filter(None, [config.scoring.substitutions])]
        log.info(f"           scored after normalising both sides: {', '.join(steps)}")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    is_tdt = model.transducer is not None and model.transducer.joint.durations
    heads = " and ".join(model.heads).replace("transducer", "TDT" if is_tdt else "transducer")
    asked = config.tokenizer
    resized = (
        config.vocabulary in (None, "replace")
        and asked.path is None
        and asked.kind != "char"
        and len(tokenizer) != asked.size
    )
    log.info(
        f"Model      {parameters / 1e6:.2f}M parameters, {heads} "
        f"head{'s' * (len(model.heads) > 1)}, {len(tokenizer)} tokens"
        + (f" (the nearest to tokenizer.size={asked.size} that this text allows)" * resized)
    )
    if config.finetune is not None:
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        thaw = config.finetune.unfreeze_at_step
        when = f", some only from step {thaw:,}" if thaw else ""
        log.info(f"           from {config.finetune.model}; {trained / 1e6:.2f}M are trained{when}")
    backend = "torch's CTC"
    if model.transducer is not None:
        backend = select_backend(device, module.objective.backend).name
    threads = f" (threads: {torch.get_num_threads()})" if device.type == "cpu" else ""
    world = module.ranks.world
    if world.is_distributed:
        nodes = f"{world.nodes} node{'s' * (world.nodes > 1)}"
        log.info(f"Ranks      {world.size} on {nodes}, started by {world.launcher}")
    log.info(
        f"Device     {device}{threads}, precision {config.trainer.precision}, "
        f"loss back end {backend}"
    )
    total, warmup = schedule.total_steps, schedule.warmup_steps
    share = f"{warmup:,} of them warm-up ({warmup / total:.0%})" if total else "no warm-up"
    log.info(f"Steps      {total:,}, {share}, peak lr {module.peak_lr:g}")
    if config.finetune and (config.finetune.unfreeze_at_step or 0) > total > 0:
        log.warning("The run ends before finetune.unfreeze_at_step, so nothing will thaw.")
    if warmup > total > 0:
        log.warning("The run ends before its warm-up does, and never reaches optim.lr.")
    corpora.warn_of_repeats()
    if model.ctc is not None:
        warn_of_crowded_frames(module)
    if asked.path is not None or config.vocabulary == "keep":
        warn_of_unknown_characters(corpora, tokenizer)


def log_data(corpora: Corpora) -> None:
    kept = sum(corpora.seconds)
    dropped = sum(np.delete(c.durations, rows).sum() for c, rows in corpora.with_usable_rows())
    reasons = f": {describe_counts(corpora.dropped)}" if corpora.dropped else ""
    log.info(
        f"Data       {hours(kept)} kept in {sum(map(len, corpora.usable)):,} utterances, "
        f"{hours(dropped)} dropped{reasons}"
    )
    if len(corpora.train) > 1:
        for corpus, seconds, passes in zip(
            corpora.train, corpora.seconds, corpora.passes, strict=True
        ):
            share = f"{seconds * passes / kept:.0%} of an epoch, in {passes:.2f} passes"
            log.info(f"           {corpus.path}: {hours(seconds)}, {share}")


def warn_of_crowded_frames(module: SpeechTraining) -> None:
    """Training names such rows as it meets them. Many of them are worth knowing of at once."""
    epochs = module.data.epochs
    frames = np.ceil(epochs.dataset.durations / module.model.frame_seconds)
    crowded = sum(int((epochs.tokens[rows] > frames[rows]).sum()) for rows in epochs.usable)
    if (share := crowded / module.data.num_rows) > CROWDED_SHARE:
        log.warning(
            f"About {share:.0%} of the utterances have more tokens than frames, so the CTC loss "
            "will leave them out. Use a larger vocabulary or encoder=conformer."
        )


def warn_of_unknown_characters(corpora: Corpora, tokenizer: Tokenizer) -> None:
    alphabet = set().union(*corpora.sample_texts())
    if unknown := sorted(tokenizer.unknown_characters(" ".join(alphabet))):
        log.warning(
            "The tokenizer cannot write these characters of the training text, so the model will "
            f"get their words wrong: {', '.join(map(repr, unknown[:20]))}. Leave tokenizer.path "
            "out, or fine-tune with vocabulary=extend. `asrkit check --model` finds their rows."
        )


def log_end(step: int, saving: Saving, measure: Measure) -> None:
    validations, folder = saving.validations, saving.folder
    name = "normalised WER" if measure.normalizer else "WER"
    log.info(f"Ended at step {step:,}: {folder.last_model}")
    interpolation = saving.best_interpolation()
    if best := interpolation or next(iter(validations.ranking), None):
        rates = ", ".join(f"{head} {name} {wer:.2%}" for head, wer in best["wer"].items())
        mix = f", interpolated at weight {best['weight']:g}" if interpolation else ""
        log.info(f"Best at step {best['step']:,}{mix} ({rates}): {folder.best_model}")
    if interpolation or not (validations.untouched_wer and validations.last_wer and step):
        return
    head, before = next(iter(validations.untouched_wer.items()))
    is_untouched = validations.ranking[0]["step"] == 0
    which = "the untouched model" if is_untouched else "an earlier one"
    kept = f"{folder.best_model.name} is {which}"
    if (after := validations.last_wer[head]) > before:
        log.warning(
            f"Fine-tuning ended worse than it began: the {name} went from {before:.2%} to "
            f"{after:.2%}. {kept}. Try a lower optim.lr, finetune.freeze=[encoder], or more data."
        )
    elif is_untouched:
        log.warning(f"No step beat the start, so {kept}, without any new head or vocabulary.")


def hours(seconds: float) -> str:
    return f"{seconds / 3600:.{3 if 0 < seconds < 360 else 2}f} h"
