"""Metrics by step, in `metrics.csv` and for TensorBoard."""

import csv
import io
import os
import time
from collections.abc import Sequence

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from asrkit.files import cannot_write, make_folder, write_text
from asrkit.training.run_folder import RunFolder


class MetricsLog:
    """The CSV has one row a step. Steps after `first_step` were lost, and are logged anew."""

    def __init__(self, folder: RunFolder, names: Sequence[str], first_step: int) -> None:
        self.path = folder.metrics
        self.columns = ["step", *names]
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self.board = make_folder(folder.tensorboard) / name
        self.add_event(file_version="brain.Event:2")
        self.add_event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START))
        rows = [row for row in self.read() if int(row["step"]) <= first_step]
        # The newest row stays open, because a validation at the same step adds to it.
        self.open_row: dict[str, object] = dict(rows.pop()) if rows else {}
        header = dict(zip(self.columns, self.columns, strict=True))
        settled = self.format([header, *rows])
        self.open_row_offset = len(settled.encode())
        write_text(self.path, settled + self.format([self.open_row] if self.open_row else []))

    def read(self) -> list[dict[str, str]]:
        if not self.path.exists():
            return []
        whole_lines = self.path.read_text(encoding="utf-8").rpartition("\n")[0]
        return list(csv.DictReader(io.StringIO(whole_lines)))

    def format(self, rows: Sequence[dict]) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, extrasaction="ignore", lineterminator="\n")
        writer.writerows(rows)
        return text.getvalue()

    def log(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self.add_event(step=step, summary=Summary(value=scalars))
        try:
            if str(self.open_row.get("step")) != str(step):
                self.open_row, self.open_row_offset = {"step": step}, self.path.stat().st_size
            self.open_row.update({name: f"{value:.7g}" for name, value in values.items()})
            with self.path.open("r+b") as file:
                file.seek(self.open_row_offset)
                file.write(self.format([self.open_row]).encode())
                file.truncate()
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def add_event(self, **fields: object) -> None:
        # Not SummaryWriter, whose thread meets a full disk with a traceback and loses its queue.
        try:
            with self.board.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
        except OSError as error:
            raise cannot_write(self.board, error) from error
