"""The LightningDataModule, and the extension point `BatchSource`."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pytorch_lightning import LightningDataModule, Trainer
from torch import distributed

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.dataset import SpeechDataset, batch_loader
from asrkit.data.sampling.plan import Plan, plan_by_windows
from asrkit.data.sampling.prefetch import Prefetching
from asrkit.data.sampling.windows import ShardedCorpora
from asrkit.distributed.collectives import Ranks
from asrkit.distributed.environment import World
from asrkit.settings import check_type
from asrkit.training.config import RunConfig, count_first
from asrkit.training.corpora import Corpora
from asrkit.training.planned_epochs import PlannedEpochs
from asrkit.training.validation.scorer import refuse_long_utterances
from asrkit.types import Batch

log = logging.getLogger(__name__)


class BatchSource(Protocol):
    """Where training batches come from."""

    def loader(self, epoch: int, *, pin_memory: bool) -> Iterable[Batch]:
        """This rank's batches from the current position to the epoch's end, sized if it can be."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


@dataclass(frozen=True)
class UserLoader:
    """A user's loader, whose state is its sampler's. lhotse's samplers have one."""

    batches: Iterable[Batch]

    def loader(self, epoch: int, *, pin_memory: bool) -> Iterable[Batch]:
        return self.batches

    def state_dict(self) -> dict[str, Any]:
        sampler: Any = getattr(self.batches, "sampler", None)
        return sampler.state_dict() if hasattr(sampler, "state_dict") else {}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self.batches.sampler.load_state_dict(state)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class NamedLoader:
    """Not a `DataLoader`, so that Lightning does not shard its batches a second time."""

    name: str
    batches: Prefetching[Batch]

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class SpeechDataModule(LightningDataModule):
    """Yields `Batch`es of `data.train`, bucketed and augmented, and of each set in `data.val`."""

    def __init__(
        self, config: RunConfig, corpora: Corpora, bundle: ModelBundle, ranks: Ranks | None = None
    ) -> None:
        super().__init__()
        self.config, self.in_run = config, ranks is not None
        self.planned = PlannedEpochs(config, corpora, bundle, ranks or Ranks())
        self.source: BatchSource = self.planned
        self.val = {
            name: SpeechDataset([corpus], sample_rate=bundle.model.sample_rate)
            for name, corpus in corpora.val.items()
        }
        for dataset in self.val.values():
            refuse_long_utterances(dataset)
        self.on_gpu = False

    def train_on(self, loader: Iterable[Batch]) -> None:
        """Train on another loader, and keep validating on `data.val`.

        Args:
            loader: Yields `Batch`es, as a `DataLoader` of `asrkit.data.CutDataset` does. A
                `Trainer`'s checkpoints hold its sampler's state.
        """
        check_type("loader", loader, Iterable, "a DataLoader of asrkit.data.CutDataset")
        self.source = UserLoader(loader)

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        self.on_gpu = trainer.strategy.root_device.type == "cuda"
        if not self.in_run:
            self.planned.ranks = ranks_of(trainer)
        if self.source is self.planned:
            trainer.reload_dataloaders_every_n_epochs = 1  # each epoch has its own plan

    def teardown(self, stage: str) -> None:
        self.planned.ahead.stop()
        if not self.in_run:
            self.planned.ranks = Ranks()

    def train_dataloader(self) -> Iterable[Batch]:
        trainer: Any = self.trainer
        epoch = 0 if trainer is None or trainer.overfit_batches else trainer.current_epoch
        loader = self.source.loader(epoch, pin_memory=self.on_gpu)
        return NamedLoader("train", loader) if self.source is self.planned else loader  # type: ignore[arg-type]

    def val_dataloader(self) -> list[NamedLoader]:
        loaders, workers = [], self.config.data.num_workers
        for name, dataset in self.val.items():
            seconds = self.planned.epochs.batch_duration
            sharded = ShardedCorpora(dataset.corpora, self.config.data.cache.limit)
            windows = sharded.windows_in_order()
            plan = plan_by_windows(dataset.durations, windows, batch_duration=seconds)
            plan = plan[: count_first(len(plan), self.config.trainer.val_batch_limit)]
            own = plan[self.planned.ranks.shard]
            # Lightning would let a rank with no batch skip the all-reduce that ends validation.
            own = own or Plan.of([own.rows])
            batches = batch_loader(dataset, own, num_workers=workers, pin_memory=self.on_gpu)
            ranks = len(self.planned.ranks)
            loaders.append(NamedLoader(name, Prefetching(batches, sharded, plan, ranks)))
        return loaders

    def state_dict(self) -> dict[str, Any]:
        """For a user's `Trainer`, which counts the planned epoch's position itself."""
        return {} if self.source is self.planned else self.source.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict and self.source is not self.planned:
            self.source.load_state_dict(state_dict)


def loader_names(loaders: Any) -> list[str]:
    """The names of a `Trainer`'s validation loaders, as metrics have them."""
    if isinstance(loaders, Mapping):
        return list(loaders)
    listed = loaders if isinstance(loaders, list | tuple) else [loaders]
    return [
        x.name if isinstance(x, NamedLoader) else f"dataloader_{n}" for n, x in enumerate(listed)
    ]


def warn_if_unsharded(trainer: Trainer) -> None:
    """A lhotse sampler that is made before the ranks have started takes itself for the only one."""
    sampler = getattr(trainer.train_dataloader, "sampler", None)
    place = {"rank": trainer.global_rank, "world_size": trainer.world_size}
    if any(getattr(sampler, name, x) != x for name, x in place.items()):
        log.warning(
            "The sampler is not sharded for this rank, so ranks may train on the same batches. "
            "Give it rank=trainer.global_rank and world_size=trainer.world_size, on each rank."
        )


def ranks_of(trainer: Trainer) -> Ranks:
    """The ranks of a user's `Trainer`. Its default process group may be NCCL's, so add gloo's."""
    if trainer.world_size == 1:
        return Ranks()
    world = World(None, trainer.global_rank, trainer.world_size, trainer.local_rank)
    return Ranks(world, group=distributed.new_group(backend="gloo"))
