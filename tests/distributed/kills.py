"""Kill a run again and again, at moments of three kinds, until it has ended."""

import itertools
import random
import signal
import time

from tests.processes import Launched, has_reached, logged_steps, wait_until

EVERYTHING_ON = [
    "trainer.accumulate_grad_batches=2",
    "trainer.log_every_n_steps=1",
    "trainer.limit_val_batches=2",
    "checkpoint.every_n_steps=2",
    "data.num_workers=2",
    "data.batch_duration=6",
    "data.augment.speeds=[0.9,1.0,1.1]",
    "data.augment.gain_db=[-9,9]",
]


def kill_repeatedly(arguments, folder, ranks, kills):
    """Return the kind of each kill that met a live run. A write is one that left a partial file."""
    chance, met = random.Random(ranks), []

    def is_writing():
        return any(folder.glob(".last.ckpt.*.partial"))

    def is_validating():  # the step that ends an epoch is logged, and its validation is not
        rows = (folder / "metrics.csv").read_text().splitlines()
        return int(rows[-1].split(",")[0]) in epoch_ends and rows[-1].endswith(",")

    reference = (folder.with_name("unbroken") / "metrics.csv").read_text().splitlines()[1:]
    epoch_ends = {int(row.split(",")[0]) for row in reference if not row.endswith(",")}
    moments = {"write": is_writing, "validation": is_validating, "random": lambda: True}
    for kind in itertools.islice(itertools.cycle(moments), kills):
        before = max(logged_steps(folder), default=0)
        with Launched(arguments, folder.with_name("output"), ranks) as job:
            job.wait_until(has_reached(folder, before + 1))
            time.sleep(chance.uniform(0, 0.3))
            job.wait_until(moments[kind])
            job.signal(signal.SIGKILL)
            wait_until(lambda job=job: not job.is_running)
        met.append(kind if moments[kind]() else "random")
    return met
