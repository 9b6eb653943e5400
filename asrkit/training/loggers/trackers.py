"""Users' loggers, and what a W&B or MLflow run needs to be one run across resumes."""

import inspect
import json
import os
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from asrkit.errors import UserError, first_line
from asrkit.files import write_text
from asrkit.settings import TARGET, import_target
from asrkit.training import lightning_compat
from asrkit.training.config import instantiate
from asrkit.training.loggers.files import RunFolderLogger
from asrkit.training.loggers.wandb_file import last_steps_in
from asrkit.training.run_folder import RunFolder, read_json
from asrkit.training.validation.scorer import Scorer

EXTRAS: dict[type[Logger], str] = {WandbLogger: "wandb", MLFlowLogger: "mlflow"}


def build_logger(section: dict[str, Any], key: str, folder: RunFolder) -> Logger:
    """Unless it is told otherwise, a logger keeps its files in the run folder, under its name."""
    kind = import_target(section[TARGET], key)
    defaults: dict[str, Any] = {"save_dir": str(folder.path)}
    if kind is WandbLogger:
        defaults["name"] = folder.path.name
    elif kind is MLFlowLogger:
        defaults["run_name"] = folder.path.name
        defaults["tracking_uri"] = os.environ.get("MLFLOW_TRACKING_URI")
        if not (section.get("tracking_uri") or defaults["tracking_uri"]):
            defaults["tracking_uri"] = f"sqlite:///{folder.path / 'mlflow.db'}"
            defaults["artifact_location"] = (folder.path / "mlartifacts").as_uri()
    taken = defaults.keys() & inspect.signature(kind).parameters.keys()
    unset = {name: defaults[name] for name in taken if section.get(name) is None}
    try:
        return instantiate(section | unset, key, Logger)
    except ModuleNotFoundError as error:
        package = f"'asrkit[{EXTRAS[kind]}]'" if kind in EXTRAS else "the package that it needs"
        raise UserError(f"{key}: {first_line(error)}. Run pip install {package}.") from error
    except UserError:
        raise
    except Exception as error:  # each logger has its own kinds, as for a store that it cannot open
        raise UserError(
            f"{key}: {first_line(error)}. Fix that, or leave the logger out."
        ) from error


class Trackers:
    """`loggers.json` holds each W&B or MLflow run's id, and each metric's last step in it.

    Neither can forget the steps that a killed run logged after its last checkpoint. A resumed
    run computes the same values again, so they are not sent twice.
    """

    def __init__(self, files: RunFolderLogger) -> None:
        self.files, self.path = files, files.folder.loggers
        self.runs: dict[str, dict[str, Any]] = read_json(self.path, {})

    @contextmanager
    def started(self, loggers: Sequence[Logger], config: dict[str, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for logger in loggers:
                if isinstance(logger, WandbLogger | MLFlowLogger):
                    stack.enter_context(self.tracking(logger, config))
                else:
                    logger.log_hyperparams(config)
            yield

    @contextmanager
    def tracking(
        self, logger: WandbLogger | MLFlowLogger, config: dict[str, Any]
    ) -> Iterator[None]:
        name = "wandb" if isinstance(logger, WandbLogger) else "mlflow"
        stored = self.runs.get(name, {})
        try:
            run_id, is_ours = lightning_compat.start_tracker(logger, stored.get("id"))
            is_new = run_id != stored.get("id")
            if is_new or name == "wandb":  # MLflow refuses to change a parameter
                logger.log_hyperparams(config)
        except Exception as error:  # each has its own kinds, for a login, a server or a store
            remedy = f"Fix that, or delete {self.path} for a new one" if stored else "Fix that"
            raise UserError(
                f"Cannot start the {name} run: {first_line(error)}. {remedy}."
            ) from error
        run = self.runs[name] = {"id": run_id, "steps": {}} if is_new else stored
        is_offline = isinstance(logger, WandbLogger) and logger.experiment.offline
        if (killed := run.pop("unfinished", None)) and Path(killed["file"]).exists():
            written = last_steps_in(Path(killed["file"]))
            run["steps"] = killed["steps"] | lightning_compat.without_prefix(logger, written)
        if name == "mlflow" and not is_new:  # a kill can leave its store a step ahead
            latest = logger.experiment.get_run(run_id).to_proto().data.metrics
            written = {metric.key: metric.step for metric in latest}
            run["steps"] |= lightning_compat.without_prefix(logger, written)
        if is_offline:  # W&B writes this file in blocks, and a kill loses the last
            file = logger.experiment.settings.sync_file
            run["unfinished"] = {"file": file, "steps": dict(run["steps"])}
        self.save()
        logger.log_metrics = partial(self.log_once, logger.log_metrics, run["steps"])  # type: ignore[method-assign]
        succeeded = False
        try:
            for step, metrics in self.files.history() if killed else ():
                logger.log_metrics(metrics, step)
            yield
            succeeded = True
        finally:
            del logger.log_metrics
            if is_ours:
                lightning_compat.finish_tracker(logger, succeeded)
                run.pop("unfinished", None)
                self.save()

    def log_once(
        self,
        send: Callable[..., None],
        last_steps: dict[str, int],
        metrics: Mapping[str, float],
        step: int | None = None,
    ) -> None:
        if step is None:
            send(metrics)
        elif new := {name: x for name, x in metrics.items() if step > last_steps.get(name, -1)}:
            send(new, int(step))
            last_steps.update(dict.fromkeys(new, int(step)))
            self.save()

    def save(self) -> None:
        write_text(self.path, json.dumps(self.runs, indent=2) + "\n")


def log_transcripts(logger: object, scorers: dict[str, Scorer], step: int) -> None:
    """Each set's first references and hypotheses, for the loggers that take text."""
    for name, scorer in scorers.items():
        if not (examples := scorer.examples.first()):
            continue
        key = f"val/{name}/transcripts"
        text = "\n".join(
            "".join(f"{who:<10}  {words}\n" for who, words in example.items())
            for example in examples
        )
        if isinstance(logger, RunFolderLogger):
            logger.log_text(key, text, step)
        elif isinstance(logger, WandbLogger):
            columns = [*examples[0]]  # a translation has no text from a head that only transcribes
            rows = [[example.get(name, "") for name in columns] for example in examples]
            logger.log_text(key, columns, rows, step=step)
        elif isinstance(logger, MLFlowLogger):
            logger.experiment.log_text(logger.run_id, text, f"{key}/step-{step:08d}.txt")
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text(key, textwrap.indent(text, "    "), step)
