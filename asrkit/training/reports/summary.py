"""The few lines that a run prints when it starts and when it ends."""

import logging
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch

from asrkit.data.validation.formats import describe
from asrkit.distributed.device import PRECISION_NAMES
from asrkit.inference.stored_features import format_of_model
from asrkit.text.lexicon import Lexicon
from asrkit.training.callbacks.best_models import BestModels, by_head
from asrkit.training.corpora import Corpora, describe_counts
from asrkit.training.defaults.choosing import log_choices
from asrkit.training.defaults.rules import Choice
from asrkit.training.module import SpeechModule
from asrkit.training.optim.schedules import TorchSchedule
from asrkit.training.planned_epochs import PlannedEpochs
from asrkit.training.targets.tasks import log_tasks
from asrkit.training.validation.advice import mostly_deletions

log = logging.getLogger(__name__)

CROWDED_FRACTION = 0.05


def log_start(
    corpora: Corpora,
    choices: list[Choice],
    module: SpeechModule,
    planned: PlannedEpochs,
    fast_paths: list[str],
) -> None:
    config, model, tokenizer, device = module.config, module.model, module.tokenizer, module.device
    log_data(corpora)
    sets = [f"{name} ({hours(corpus.durations.sum())})" for name, corpus in corpora.val.items()]
    log.info(f"Validation {', '.join(sets)}")
    if normalizer := module.scoring.asked:
        steps = [*normalizer.names, *filter(None, [config.scoring.substitutions])]
        log.info(f"           scored after normalising both sides: {', '.join(steps)}")
    log_choices(choices)
    if module.prompter.format:
        log_tasks(corpora.tasks, module.bundle, module.prompter)
    if features := model.precomputed:
        projected = f", projected to {features.output_dim}" * (
            features.output_dim != features.width
        )
        log.info(
            f"Features   {describe(format_of_model(features))}{projected}; an encoder frame "
            f"every {1000 * model.frame_seconds:g} ms"
        )
    parameters = sum(parameter.numel() for parameter in model.parameters())
    titles = [head.title for head in module.objective.heads.values()]
    heads = f"{' and '.join(titles)} {'heads' if len(titles) > 1 else 'head'}"
    asked = config.tokenizer
    resized = (
        config.vocabulary in (None, "replace")
        and asked.path is None
        and asked.lexicon is None
        and asked.kind not in ("char", "word")
        and not (asked.aggregate or module.prompter.format)
        and len(tokenizer) != asked.size
    )
    nearest = (
        f" (the nearest to tokenizer.size={asked.size} that this text allows)" if resized else ""
    )
    log.info(
        f"Model      {parameters / 1e6:.2f}M parameters, {heads}, {len(tokenizer)} tokens{nearest}"
    )
    if config.finetune is not None:
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        thaw = config.finetune.unfreeze_at_step
        when = f", some only from step {thaw:,}" if thaw else ""
        log.info(f"           from {config.finetune.model}; {trained / 1e6:.2f}M are trained{when}")
    backends = " and ".join(loss.backend(device) for loss in module.objective.losses.values())
    precision = PRECISION_NAMES[module.autocast_type]
    if device.type == "cuda" and config.trainer.tf32:
        precision += " and TF32"
    threads = f" (threads: {torch.get_num_threads()})" if device.type == "cpu" else ""
    world = module.ranks.world
    if world.is_distributed:
        nodes = f"{world.nodes} node{'s' if world.nodes > 1 else ''}"
        log.info(f"Ranks      {world.size} on {nodes}, started by {world.launcher}")
    log.info(f"Device     {device}{threads}, precision {precision}, loss back end {backends}")
    if fast_paths:
        log.info(f"Speed      {', '.join(fast_paths)}")
    log_steps(module)
    corpora.warn_of_repeats()
    if config.loss.get("otc") and len(model.heads) > 1:
        log.warning(
            "loss.otc is for the CTC head alone, so the other head learns the text with its flaws. "
            "For flawed text, train with heads=ctc."
        )
    if module.objective.skips_short:
        warn_of_crowded_frames(planned, model.frame_seconds, isinstance(tokenizer, Lexicon))


def log_steps(module: SpeechModule) -> None:
    schedule = module.schedule
    total, warmup = schedule.total_steps, schedule.warmup_steps
    peak = f"peak lr {module.optimizer.defaults['lr']:g}"
    if budget := module.time_budget:
        whole, used = (timedelta(seconds=round(x)) for x in (budget.seconds, budget.spent))
        shape = f"{schedule.warmup:.0%} of it" if schedule.warmup < 1 else f"{warmup:,} steps"
        log.info(f"Time       {whole} in all, {used} used so far, {shape} warm-up, {peak}")
        return
    shape = f"{warmup:,} of them warm-up ({warmup / total:.0%})" if total else "no warm-up"
    if isinstance(schedule, TorchSchedule):
        shape = f"scheduled by {schedule.factory.__name__}"
    log.info(f"Steps      {total:,}, {shape}, {peak}")
    if not module.config.trainer.fast_dev_run:
        warn_of_early_end(module, total)


def warn_of_early_end(module: SpeechModule, total: int) -> None:
    finetune = module.config.finetune
    if finetune and (finetune.unfreeze_at_step or 0) > total > 0:
        log.warning("The run ends before finetune.unfreeze_at_step, so nothing will thaw.")
    if module.schedule.warmup_steps > total > 0:
        log.warning("The run ends before its warm-up does, and never reaches optim.lr.")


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
            part = f"{seconds * passes / kept:.0%} of an epoch, in {passes:.2f} passes"
            log.info(f"           {corpus.path}: {hours(seconds)}, {part}")


def warn_of_crowded_frames(planned: PlannedEpochs, frame_seconds: float, are_phones: bool) -> None:
    """Training names such rows as it meets them. Many of them are worth knowing of at once."""
    epochs = planned.epochs
    frames = np.ceil(epochs.dataset.durations / frame_seconds)
    crowded = sum(int((epochs.tokens[rows] > frames[rows]).sum()) for rows in epochs.usable)
    if (fraction := crowded / planned.num_rows) > CROWDED_FRACTION:
        remedy = "" if are_phones else "a larger vocabulary or "
        log.warning(
            f"About {fraction:.0%} of the utterances have more tokens than frames, so the CTC loss "
            f"cannot fit their text. Use {remedy}a lower model.encoder.subsampling."
        )


def log_end(module: SpeechModule, models: BestModels, unfinished: str) -> None:
    step, validations, folder = module.global_step, models.validations, models.folder
    if module.config.trainer.profiler and isinstance(module.config.trainer.profiler, str):
        log.info(f"Profile in {Path(module.config.run_dir) / 'fit-profile*'}")
    if module.config.trainer.fast_dev_run:
        log.info("trainer.fast_dev_run has trained, validated and saved, and keeps nothing.")
        return
    name = f"{'normalised ' if module.scoring.normalizer else ''}{module.scoring.ranks_by.upper()}"
    log.info(f"{'Stopped' if unfinished else 'Ended'} at step {step:,}: {folder.last_model}")
    interpolation = models.best_interpolation()
    if best := interpolation or next(iter(validations.ranking), None):
        rates = ", ".join(f"{head} {name} {rate:.2%}" for head, rate in by_head(best).items())
        if "telling_cer" in best:
            rates += f"; picked by CER, {best['telling_cer']:.2%}, as most words are wrong"
        if lost := best.get("unreadable"):
            rates += f"; unreadable utterances counted as wrong: {lost:,}"
        mix = f", interpolated at weight {best['weight']:g}" if interpolation else ""
        title = "Best so far" if unfinished else "Best"
        log.info(f"{title} at step {best['step']:,}{mix} ({rates}): {folder.best_model}")
        if default := best.get("default_head"):
            log.info(f"Its {default} head validated better, and is its default (decoding.head).")
    if module.time_budget and not unfinished:
        warn_of_early_end(module, step)  # its steps were not known at the start
    if unfinished:
        log.warning(unfinished)
    elif module.scorers and (advice := mostly_deletions(module.scorers, step, module.config)):
        log.warning(advice)
    if unfinished or interpolation or not best:
        return
    if not (validations.untouched_wer and validations.last_wer and step):
        return
    before, after = (
        next(iter(x.values())) for x in (validations.untouched_wer, validations.last_wer)
    )
    which = {0: "the pretrained model", step: "the last one"}.get(best["step"], "an earlier one")
    outcome = f"{folder.best_model.name} is {which}"
    if after > before:
        log.warning(
            f"Fine-tuning ended worse than it began: the {name} went from {before:.2%} to "
            f"{after:.2%}. {outcome}. Try a lower optim.lr, finetune.freeze=[encoder], or more "
            "data."
        )
    elif best["step"] == 0:
        log.warning(f"No step beat the start, so {outcome}, without any new head or vocabulary.")


def hours(seconds: float) -> str:
    return f"{seconds / 3600:.{3 if 0 < seconds < 360 else 2}f} h"
