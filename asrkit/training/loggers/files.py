"""The run folder's own logger: `metrics.csv` and TensorBoard's event files."""

import csv
import io
import os
import textwrap
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pytorch_lightning.loggers import Logger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from asrkit.files import cannot_write, make_folder, write_text
from asrkit.settings import flatten
from asrkit.training.run_folder import RunFolder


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
        self.rewrite([row for row in self.read() if int(row["step"]) <= first_step], [])

    @property
    def save_dir(self) -> str:
        return str(self.folder.path)

    def read(self) -> list[dict[str, str]]:
        if not self.path.exists():
            return []
        whole_lines = self.path.read_text(encoding="utf-8").rpartition("\n")[0]
        return list(csv.DictReader(io.StringIO(whole_lines)))

    def history(self) -> list[tuple[int, dict[str, float]]]:
        rows = [(int(row.pop("step")), row) for row in self.read()]
        return [(step, {name: float(x) for name, x in row.items() if x}) for step, row in rows]

    def rewrite(self, rows: list[dict[str, str]], new_columns: list[str]) -> None:
        self.columns = [*dict.fromkeys([*self.columns, *(rows[0] if rows else ()), *new_columns])]
        # The newest row stays open, because a validation at the same step adds to it.
        self.open_row = rows.pop() if rows else {}
        settled = self.format([dict(zip(self.columns, self.columns, strict=True)), *rows])
        self.open_row_offset = len(settled.encode())
        write_text(self.path, settled + self.format([self.open_row] if self.open_row else []))

    def format(self, rows: Sequence[dict]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self.columns, lineterminator="\n").writerows(rows)
        return text.getvalue()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # After a step, some of Lightning's callbacks still count the steps before it.
        step = max(int(self.open_row.get("step", 0)), int(step or 0))
        values = {name: float(value) for name, value in metrics.items() if name != "step"}
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self.add_event(step=step, summary=Summary(value=scalars))
        if new_columns := [name for name in values if name not in self.columns]:
            self.rewrite(self.read(), new_columns)
        try:
            if self.open_row.get("step") != str(step):
                self.open_row, self.open_row_offset = {"step": str(step)}, self.path.stat().st_size
            self.open_row.update({name: f"{value:.7g}" for name, value in values.items()})
            with self.path.open("r+b") as file:
                file.seek(self.open_row_offset)
                file.write(self.format([self.open_row]).encode())
                file.truncate()
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        plain = {
            key: value if isinstance(value, int | float) else str(value)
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
