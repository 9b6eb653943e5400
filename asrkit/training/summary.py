"""The few lines that a run prints when it starts and when it ends."""

import logging
from collections import Counter

import torch

from asrkit.losses.backends import select_backend
from asrkit.text.tokenizer import Tokenizer
from asrkit.training.config import RunConfig
from asrkit.training.data import Corpora
from asrkit.training.module import SpeechTraining
from asrkit.training.run_folder import RunFolder
from asrkit.training.saving import Validations

log = logging.getLogger(__name__)


def log_start(
    config: RunConfig, corpora: Corpora, module: SpeechTraining, device: torch.device
) -> None:
    model, schedule, tokenizer = module.model, module.schedule, module.bundle.tokenizer
    kept, dropped = corpora.durations[corpora.kept], corpora.durations[~corpora.kept]
    reasons = f": {corpora.describe_dropped()}" if len(dropped) else ""
    log.info(
        f"Data       {hours(kept.sum())} kept in {len(kept):,} utterances, "
        f"{hours(dropped.sum())} dropped{reasons}"
    )
    sets = [f"{name} ({hours(corpus.durations.sum())})" for name, corpus in corpora.val.items()]
    log.info(f"Validation {', '.join(sets)}")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    is_tdt = model.transducer is not None and model.transducer.joint.durations
    heads = " and ".join(model.heads).replace("transducer", "TDT" if is_tdt else "transducer")
    asked = config.tokenizer
    resized = asked.path is None and asked.kind != "char" and len(tokenizer) != asked.size
    log.info(
        f"Model      {parameters / 1e6:.2f}M parameters, {heads} "
        f"head{'s' * (len(model.heads) > 1)}, {len(tokenizer)} tokens"
        + (f" (the nearest to tokenizer.size={asked.size} that this text allows)" * resized)
    )
    backend = "torch's CTC"
    if model.transducer is not None:
        backend = select_backend(device, module.objective.backend).name
    threads = f" (threads: {torch.get_num_threads()})" if device.type == "cpu" else ""
    log.info(
        f"Device     {device}{threads}, precision {config.trainer.precision}, "
        f"loss back end {backend}"
    )
    total, warmup = schedule.total_steps, schedule.warmup_steps
    share = f"{warmup:,} of them warm-up ({warmup / total:.0%})" if total else "no warm-up"
    log.info(f"Steps      {total:,}, {share}, peak lr {module.peak_lr:g}")
    if warmup > total > 0:
        log.warning("The run ends before its warm-up does, and never reaches optim.lr.")
    if asked.path is not None:
        warn_of_unknown_characters(corpora, tokenizer)


def warn_of_unknown_characters(corpora: Corpora, tokenizer: Tokenizer) -> None:
    counts: Counter[str] = Counter()
    for text in corpora.kept_texts():
        counts.update(text)
    unknown = [c for c, _ in counts.most_common() if tokenizer.unknown_id in tokenizer.encode(c)]
    if unknown:
        log.warning(
            "The tokenizer cannot write these characters of the training text, so the model will "
            f"get their words wrong: {', '.join(f'{c!r} ({counts[c]:,})' for c in unknown[:20])}. "
            "Leave tokenizer.path out to train one that can."
        )


def log_end(step: int, validations: Validations, folder: RunFolder) -> None:
    log.info(f"Ended at step {step:,}: {folder.last_model}")
    for best in validations.ranking[:1]:
        rates = ", ".join(f"{head} WER {wer:.2%}" for head, wer in best["wer"].items())
        log.info(f"Best at step {best['step']:,} ({rates}): {folder.best_model}")


def hours(seconds: float) -> str:
    return f"{seconds / 3600:.{3 if 0 < seconds < 360 else 2}f} h"
