"""Settle a run's batch size before its first step, and explain a lack of memory at any."""

import logging
import math

import numpy as np

from asrkit.checkpoint.run_checkpoint import RunCheckpoint
from asrkit.errors import UserError
from asrkit.training.memory.probe import MemoryProbe, Shape, costliest
from asrkit.training.planned_epochs import PlannedEpochs

log = logging.getLogger(__name__)

FEWEST_STEPS_AN_EPOCH = 20  # with auto: fewer, larger steps would learn less


def settle_batch_size(data: PlannedEpochs, probe: MemoryProbe, saved: RunCheckpoint | None) -> None:
    """With `auto`, the size that the run has recorded stands while it fits."""
    if data.config.batch_duration != "auto":
        return
    probe.refuse_too_large_a_model()
    longest, ranks = longest_utterance(data), data.ranks
    recorded = recorded_size(saved) if saved else None
    if recorded:
        batch = longest._replace(utterances=max(1, int(recorded / longest.seconds)))
        if all(ranks.gather(probe.has_room_for(batch))):
            data.resize(recorded)
            return
    seconds = sum(data.dataset.durations[rows].sum() for rows in data.epochs.usable)
    limit = recorded or max(1, int(seconds / len(ranks) / FEWEST_STEPS_AN_EPOCH))
    if (own := probe.largest(longest, limit)) is None:
        raise probe.out_of_memory(longest, longest, limit)
    data.resize(size := min(ranks.gather(own)))
    reason = f"for {FEWEST_STEPS_AN_EPOCH} steps an epoch" if size == limit else "that fits"
    log.info(f"Batches    data.batch_duration={size:g}, the largest {reason}")


def recorded_size(saved: RunCheckpoint) -> float | None:
    was_auto = saved.training["config"]["data"]["batch_duration"] == "auto"
    return saved.training["data"]["batch_limits"][0] if was_auto else None


def try_costliest_batches(data: PlannedEpochs, probe: MemoryProbe) -> None:
    probe.refuse_too_large_a_model()
    for shape in costliest(data.rest_of_epoch(), data.epochs, data.epoch):
        if not probe.fits(shape):
            raise lack_of_memory(shape, data, probe)


def lack_of_memory(shape: Shape, data: PlannedEpochs, probe: MemoryProbe) -> UserError:
    return probe.out_of_memory(shape, longest_utterance(data), data.epochs.batch_duration)


def longest_utterance(data: PlannedEpochs) -> Shape:
    """The longest that any epoch can hold, after augmentation."""
    epochs, rows = data.epochs, np.concatenate(data.epochs.usable)
    seconds = float(data.dataset.durations[rows].max()) / min(epochs.augmentation.speeds)
    tokens = float(epochs.tokens[rows].max())
    if epochs.augmentation.join_share:
        seconds, tokens = max(seconds, min(2 * seconds, epochs.longest_joined)), 2 * tokens
    return Shape(1, seconds, math.ceil(tokens))
