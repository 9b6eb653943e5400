"""The run folder's own logger: `metrics.csv` and TensorBoard's event files."""

import csv
import io
import logging
import os
import textwrap
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from pytorch_lightning.loggers import Logger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from asrkit.files import cannot_write, make_folder, write_text
from asrkit.logs import printable
from asrkit.settings import flatten
from asrkit.training.run_folder import RunFolder, keep_copy

log = logging.getLogger(__name__)


class RunFolderLogger(Logger):
    """The CSV has one row a step. Steps after `first_step` were lost, and are logged anew."""

    name = version = ""  # so that Lightning's callbacks write straight into the run folder

    def __init__(self, folder: RunFolder, names: Sequence[str], first_step: int) -> None:
        super().__init__()
        self.folder, self.path = folder, folder.metrics
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self.board = make_folder(folder.tensorboard) / name
        self.add_event(file_version="brain.Event:2")
        self.add_event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START))
        self.columns = ["step", *names]
        rows, is_as_written = self.read()
        if not is_as_written and (first_step or self.path.exists()):
            rows = self.rebuild()
        self.rewrite([row for row in rows if int(row["step"]) <= first_step], [])

    @property
    def save_dir(self) -> str:
        return str(self.folder.path)

    def read(self) -> tuple[list[dict[str, str]], bool]:
        """The rows, if they are numbers between commas, and whether a run writes them just so."""
        with suppress(OSError, ValueError, KeyError, TypeError, csv.Error):
            content = self.path.read_bytes()
            reader = csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline=""))
            rows = [row for row in reader if None not in row.values()]  # a kill can cut one short
            for row in rows:
                row |= {name: x and f"{float(x):.7g}" for name, x in row.items() if name != "step"}
            rows.sort(key=lambda row: int(row["step"]))
            columns = [*dict.fromkeys(["step", *(reader.fieldnames or ())])]
            return rows, content.startswith(as_csv(columns, [header(columns), *rows]).encode())
        return [], False

    def rebuild(self) -> list[dict[str, str]]:
        """TensorBoard has the same values, whatever a spreadsheet has made of the CSV."""
        from tensorboard.backend.event_processing import event_accumulator  # slow to import

        message = f"{self.path} is not as the run left it, so it is restored from tensorboard/."
        if self.path.exists():
            message += f" The changed file is kept as {keep_copy(self.path).name}."
        log.warning(message)
        rows = {int(row["step"]): row for row in self.read()[0]}
        events = event_accumulator.EventAccumulator(str(self.folder.tensorboard), {"scalars": 0})
        board_log = logging.getLogger("tensorboard")  # it would warn of each resume
        level = board_log.level
        board_log.setLevel(logging.ERROR)
        events.Reload()
        board_log.setLevel(level)
        for name in events.Tags()["scalars"]:
            for event in events.Scalars(name):
                rows.setdefault(event.step, {"step": str(event.step)})[name] = f"{event.value:.7g}"
        return [rows[step] for step in sorted(rows)]

    def rebuild_if_replaced(self) -> None:
        """A spreadsheet may save the file while the run goes on."""
        if not self.path.exists() or self.path.stat().st_size != self.size:
            self.rewrite(self.rebuild(), [])

    def history(self) -> list[tuple[int, dict[str, float]]]:
        self.rebuild_if_replaced()
        rows = [(int(row.pop("step")), row) for row in self.read()[0]]
        return [(step, {name: float(x) for name, x in row.items() if x}) for step, row in rows]

    def rewrite(self, rows: list[dict[str, str]], new_columns: list[str]) -> None:
        self.columns = [*dict.fromkeys([*self.columns, *chain(*rows), *new_columns])]
        # The newest row stays open, because a validation at the same step adds to it.
        self.open_row = rows.pop() if rows else {}
        settled = as_csv(self.columns, [header(self.columns), *rows])
        self.open_row_offset = len(settled.encode())
        write_text(
            self.path, settled + as_csv(self.columns, [self.open_row] if self.open_row else [])
        )
        self.size = self.path.stat().st_size

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.rebuild_if_replaced()
        # After a step, some of Lightning's callbacks still count the steps before it.
        step = max(int(self.open_row.get("step", 0)), int(step or 0))
        values = {name: float(value) for name, value in metrics.items() if name != "step"}
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self.add_event(step=step, summary=Summary(value=scalars))
        if new_columns := [name for name in values if name not in self.columns]:
            self.rewrite(self.read()[0], new_columns)
        try:
            if self.open_row.get("step") != str(step):
                self.open_row, self.open_row_offset = {"step": str(step)}, self.size
            self.open_row.update({name: f"{value:.7g}" for name, value in values.items()})
            with self.path.open("r+b") as file:
                file.seek(self.open_row_offset)
                file.write(as_csv(self.columns, [self.open_row]).encode())
                self.size = file.truncate()
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        plain = {
            key: value if isinstance(value, int | float) else printable(str(value))
            for key, value in flatten(params).items()
        }
        self.add_event(summary=hparams_pb(plain))

    def log_text(self, key: str, text: str, step: int) -> None:
        # Indented, since TensorBoard would read a transcript as Markdown.
        self.add_event(step=step, summary=text_pb(key, textwrap.indent(text, "    ")))

    def add_event(self, **fields: object) -> None:
        # Not SummaryWriter, whose thread meets a full disk with a traceback and loses its queue.
        try:
            with self.board.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
        except OSError as error:
            raise cannot_write(self.board, error) from error


def header(columns: Sequence[str]) -> dict[str, str]:
    return {name: name for name in columns}


def as_csv(columns: Sequence[str], rows: Sequence[dict[str, str]]) -> str:
    text = io.StringIO()
    csv.DictWriter(text, columns, lineterminator="\n").writerows(rows)
    return text.getvalue()
