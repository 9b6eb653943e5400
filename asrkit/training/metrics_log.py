"""Metrics by step, in `metrics.csv` and for TensorBoard."""

import csv
import io
from collections.abc import Sequence

from torch.utils.tensorboard import SummaryWriter

from asrkit.files import write_text
from asrkit.training.run_folder import RunFolder


class MetricsLog:
    """The CSV has one row a step. Steps after `first_step` were lost, and are logged anew."""

    def __init__(self, folder: RunFolder, names: Sequence[str], first_step: int) -> None:
        self.path = folder.metrics
        self.columns = ["step", *names]
        self.board = SummaryWriter(str(folder.tensorboard), purge_step=first_step + 1)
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
        for name, value in values.items():
            self.board.add_scalar(name, value, step)
        if str(self.open_row.get("step")) != str(step):
            self.open_row, self.open_row_offset = {"step": step}, self.path.stat().st_size
        self.open_row.update({name: f"{value:.7g}" for name, value in values.items()})
        with self.path.open("r+b") as file:
            file.seek(self.open_row_offset)
            file.write(self.format([self.open_row]).encode())
            file.truncate()

    def close(self) -> None:
        self.board.close()
