"""Take up the state that `last.ckpt` holds."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from pytorch_lightning import Callback

from asrkit.checkpoint.build import names_foreign_class
from asrkit.checkpoint.run_checkpoint import DamagedCheckpoint, RunCheckpoint, read_content, unpack
from asrkit.config.resume import BATCH_SIZE_KEYS, LENGTH_KEYS, with_later_keys
from asrkit.distributed.collectives import Ranks
from asrkit.errors import UserError
from asrkit.settings import flatten
from asrkit.training.callbacks.best_models import BestModels, Validations
from asrkit.training.callbacks.states import load_loss_terms
from asrkit.training.config import RunConfig
from asrkit.training.corpora import Corpora
from asrkit.training.module import SpeechModule
from asrkit.training.planned_epochs import PlannedEpochs, ranks_in
from asrkit.training.run_folder import ELSEWHERE, RunFolder

log = logging.getLogger(__name__)


class Saved(NamedTuple):
    path: Path
    content: dict[str, Any]


def read_checkpoint(folder: RunFolder, ranks: Ranks) -> Saved:
    """The latest one that is whole on every rank."""
    faults: list[str] = []
    for path in (folder.checkpoint, folder.previous_checkpoint):
        fault = ""
        try:
            # The run replaces this file, and on NFS that would end the other nodes' maps of it.
            content = read_content(path, may_map=False)
        except DamagedCheckpoint as error:
            fault = str(error)
        except FileNotFoundError:
            fault = f"There is no {path.name}."
        except OSError as error:
            raise UserError(f"{path}: cannot read it ({error.strerror}). {ELSEWHERE}") from error
        if fault := max(ranks.gather(fault)):
            faults.append(fault)
            continue
        if faults:
            log.warning(f"{faults[0]} The run goes back to {path.name}.")
        return Saved(path, content)
    raise UserError(
        f"{' '.join(faults)} Restore a copy to resume the run, or fine-tune one of its models in "
        "another run_dir."
    )


def unpack_checkpoint(saved: Saved, config: RunConfig) -> RunCheckpoint:
    # Outside fine-tuning, a foreign class is one that the user's own config names.
    trusted = config.finetune.trust_code if config.finetune else names_foreign_class(config.model)
    return unpack(saved.content, saved.path, trust_code=trusted, to_resume=True)


def changed_keys(state: dict[str, Any], config: dict[str, Any], keys: set[str]) -> set[str]:
    """Since the checkpoint, which may be older than the folder's `config.yaml`."""
    before, after = flatten(with_later_keys(state["config"])), flatten(config)
    return {key for key in keys if before[key] != after[key]}


def restore(
    state: dict[str, Any],
    config: dict[str, Any],
    fingerprints: dict[str, str],
    module: SpeechModule,
    planned: PlannedEpochs,
    best: BestModels,
    corpora: Corpora,
) -> int | None:
    """Restore `module`, `planned` and `best`. Return the run's last step, if that still holds."""
    changed_data = [k for k, v in fingerprints.items() if state["fingerprints"][k] != v]
    reread = [key for key in changed_data if corpora.once_had(key, state["fingerprints"][key])]
    if len(reread) < len(changed_data) and not module.config.checkpoint.accept_changed_data:
        raise UserError(
            f"{best.folder.path} holds a run on other data: the rows of "
            f"{' and '.join(changed_data)} have changed. Give this run another run_dir, or "
            "pass checkpoint.accept_changed_data=true to resume that one on the new rows."
        )
    if reread:
        log.warning(
            f"The run has used the rows of {' and '.join(reread)} that are marked _skipme, or a "
            "tarred set's older manifest. From here on it does not."
        )
    load_loss_terms(module.objective, state.get("loss_terms", {}), best.folder.path)
    if "data.train" in changed_data:
        log.warning("data.train has changed, so the current epoch starts again.")
        state["data"]["pending_rows"] = []
    if rescored := [key for key in changed_data if key != "data.train"]:
        log.warning(f"{rescored[0]} has changed, so earlier models no longer compete for best.")
    else:
        best.validations = Validations(**state["validations"])
    planned.load_state_dict(state["data"])
    # A run from before these keys has ranked its models by the raw WER, and goes on so.
    module.scoring.normalizes_unasked = state["data"].get("normalizes_unasked", False)
    module.scoring.ranks_by = state["data"].get("ranks_by", "wer")
    if module.ema:
        trained = {name: state["unaveraged"][name] for name in module.changing}
        module.model.load_state_dict(trained, strict=False)
    # A stored fp16 run's optimiser was not fused, and its groups would bring that back.
    for stored, own in zip(
        state["optimizer"]["param_groups"], module.optimizer.param_groups, strict=False
    ):
        if "fused" in own:
            stored["fused"] = own["fused"]
    module.optimizer.load_state_dict(state["optimizer"])
    is_replanned = (
        changed_data
        or changed_keys(state, config, LENGTH_KEYS | BATCH_SIZE_KEYS)
        or state["data"]["batch_limits"][0] != planned.epochs.batch_duration
        or ranks_in(state["data"]) != len(planned.ranks)
    )
    return None if is_replanned else state["total_steps"]


def forget_changed_callbacks(
    state: dict[str, Any], config: dict[str, Any], from_python: list[Callback]
) -> None:
    """A stored state could undo a change to `trainer.callbacks`: it may hold their arguments."""
    if state["config"]["trainer"].get("callbacks") != config["trainer"]["callbacks"]:
        keys = {callback.state_key for callback in from_python}
        state["callbacks"] = {
            key: x for key, x in state.get("callbacks", {}).items() if key in keys
        }
        state["stopped_by"] = []


def was_stopped_early(state: dict[str, Any], config: dict[str, Any], callbacks: list[str]) -> bool:
    """A run that a callback has ended stays ended, until its length or its callbacks change."""
    lengths = LENGTH_KEYS if "time_budget" in state else LENGTH_KEYS - {"trainer.max_time"}
    is_as_long = not changed_keys(state, config, lengths)
    return bool(callbacks) and state.get("stopped_by") == callbacks and is_as_long


def log_resuming(state: dict[str, Any], changes: list[str], ranks: int, total_steps: int) -> None:
    if (before := ranks_in(state["data"])) != ranks:
        changes = [*changes, f"the number of ranks was {before}, is now {ranks}"]
    changed = f" Changed: {'; '.join(changes)}." if changes else ""
    log.info(f"Resuming from step {state['step']:,}.{changed}")
    if total_steps < state["step"]:
        log.warning("The run is already past the length asked for, and stays as it is.")
