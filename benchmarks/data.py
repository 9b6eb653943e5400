"""The data path at scale, on a made-up corpus with LibriSpeech's lengths.

    python -m benchmarks.data [start-up] [resume] [loader] [padding] [cycles] [--rows N...]

start-up  seconds and peak memory until `asrkit train` has taken a step, cold and warm
resume    seconds to the first step late in an epoch, beside a warm start, and the audio then read
loader    audio seconds a CPU second, from 16 kHz FLAC with speed perturbation
padding   the fraction of an epoch's batches that is padding, with 30 buckets
cycles    memory, processes and open files over 20 epochs, each with a validation
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

from asrkit.data.augment import Augmentation
from asrkit.data.dataset import SpeechDataset
from asrkit.data.index import open_corpus
from asrkit.data.public.demo import CORPUS
from asrkit.data.sampling.plan import plan_epoch
from benchmarks.measure import table
from benchmarks.processes import Usage, usage_of

FILES, RATE, WORDS_A_SECOND, CYCLES = 500, 16000, 2.7, 20
SPEEDS = [0.9, 1.0, 1.1]
# The asrkit command, which also prints each audio file that it or a worker opens.
NOTING_AUDIO = """
import sys
from asrkit.cli.main import main
def note(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".flac"):
        print("opened", arguments[0], file=sys.stderr, flush=True)
sys.addaudithook(note)
sys.exit(main())
"""


def librispeech_like(count: int) -> np.ndarray:
    """Seconds: most between 12 and 16, with a long tail of short ones, for a mean of 12.3."""
    random = np.random.default_rng(0)
    usual = np.minimum(random.normal(14.6, 1.3, count), 17.3)
    return np.where(random.random(count) < 0.7, usual, random.uniform(1.4, 12.5, count)).round(2)


class Workshop:
    def __init__(self, folder: Path) -> None:
        self.folder, self.durations = folder, librispeech_like(FILES)
        speech, rate = soundfile.read(CORPUS / "test.opus")
        assert rate == RATE
        (folder / "audio").mkdir()
        for number, seconds in enumerate(self.durations):
            clip = np.roll(speech, number * 1000)[: round(seconds * RATE)]
            soundfile.write(folder / f"audio/{number}.flac", clip, RATE)
        random, letters = np.random.default_rng(0), list("etaoinshrdlucmfwypvbgk'")
        lexicon = ["".join(random.choice(letters, random.integers(2, 8))) for _ in range(50_000)]
        self.words = [lexicon[rank % len(lexicon)] for rank in random.zipf(1.2, 1_000_003)]

    def manifest(self, rows: int) -> Path:
        """Each row has a path of its own, through a link to the one folder of audio."""
        with (path := self.folder / f"{rows}.jsonl").open("w") as file:
            for row in range(rows):
                link, number = divmod(row, FILES)
                if number == 0 and not (self.folder / f"speaker-{link}").exists():
                    (self.folder / f"speaker-{link}").symlink_to("audio")
                seconds, start = self.durations[number], row * 41 % (len(self.words) - 50)
                text = " ".join(self.words[start : start + round(seconds * WORDS_A_SECOND)])
                audio = f"{self.folder}/speaker-{link}/{number}.flac"
                print(
                    json.dumps({"audio_filepath": audio, "duration": seconds, "text": text}),
                    file=file,
                )
        return path

    @contextmanager
    def training(
        self,
        manifest: Path,
        *keys: str,
        run_dir: Path | None = None,
        program: tuple[str, str] = ("-m", "asrkit"),
    ) -> Iterator[tuple[subprocess.Popen, Path]]:
        """A running `asrkit train`, and its metrics.csv."""
        run_dir = run_dir or Path(tempfile.mkdtemp(dir=self.folder))
        places = [f"data.train={manifest}", f"data.val={self.manifest(4)}", f"run_dir={run_dir}"]
        command = [
            sys.executable,
            *program,
            "train",
            "experiment=plain",
            "size=tiny",
            *places,
            *keys,
        ]
        # One thread, which leaves a core to the workers and to this script.
        environment = os.environ | {
            "ASRKIT_CACHE": str(self.folder / "cache"),
            "OMP_NUM_THREADS": "1",
        }
        with (run_dir / "stderr").open("w") as log:
            process = subprocess.Popen(command, env=environment, stderr=log, process_group=0)
        try:
            yield process, run_dir / "metrics.csv"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            if process.wait() > 0:
                sys.exit((run_dir / "stderr").read_text())

    def start_up(self, sizes: list[int]) -> str:
        rows, first = [["rows", "cache", "s", "x first", "MB", "MB more"]], None
        for size in sizes:
            manifest = self.manifest(size)
            for state in ("cold", "warm"):
                started, peak, looked = time.perf_counter(), 0.0, 0.0
                with self.training(manifest, f"data.augment.speeds={SPEEDS}") as (process, metrics):
                    while process.poll() is None and not logged(metrics):
                        # Looking takes a tenth of a core, so it is frequent only in the step.
                        if time.perf_counter() - looked > (0.2 if metrics.exists() else 2):
                            peak = max(peak, usage_of(process.pid).megabytes)
                            looked = time.perf_counter()
                        time.sleep(0.1)
                    taken = time.perf_counter() - started
                first = first or (taken, peak)
                figures = f"{taken:.0f} {taken / first[0]:.1f} {peak:.0f} {peak - first[1]:.0f}"
                rows.append([f"{size:,}", state, *figures.split()])
        return table(rows)

    def resume(self, size: int) -> str:
        """Training 99% of the epoch would take days, so the checkpoint is moved on to there."""
        manifest, run_dir = self.manifest(size), self.folder / "resumed"
        run_dir.mkdir()

        def seconds_to_step(*keys: str, **options: Any) -> float:
            started = time.perf_counter()
            with self.training(manifest, *keys, **options) as (process, metrics):
                before = len(logged(metrics))
                while process.poll() is None and len(logged(metrics)) <= before:
                    time.sleep(0.1)
                return time.perf_counter() - started

        seconds_to_step(run_dir=run_dir)  # which leaves the checkpoint of step 0
        saved = torch.load(run_dir / "last.ckpt")
        state = saved["training"]["data"]
        done = (len(state["pending_bounds"]) - 1) * 99 // 100
        used = state["pending_rows"][: state["pending_bounds"][done]]
        state["pending_rows"] = state["pending_rows"][len(used) :]
        state["pending_bounds"] = state["pending_bounds"][done:] - len(used)
        saved["training"]["step"] = state["batches_done"] = done
        torch.save(saved, run_dir / "last.ckpt")

        def resumed(**options: Any) -> float:
            (run_dir / "metrics.csv").unlink()
            return seconds_to_step(run_dir=run_dir, **options)

        warm, late = np.min([(seconds_to_step(), resumed()) for _ in range(3)], axis=0)
        resumed(program=("-c", NOTING_AUDIO))
        opened = re.findall(r"opened .*speaker-(\d+)/(\d+)", (run_dir / "stderr").read_text())
        rows = {int(link) * FILES + int(number) for link, number in opened}
        return (
            f"to the first step, best of 3: {warm:.1f} s from a warm start, {late:.1f} s at step "
            f"{done:,} ({late / warm:.2f}x); of {len(rows)} files then read, "
            f"{len(rows.intersection(used.tolist()))} had been used"
        )

    def loader(self) -> str:
        torch.set_num_threads(1)
        dataset = SpeechDataset([open_corpus(self.manifest(FILES))], sample_rate=RATE)
        rates = []
        for speeds in ([1.0], SPEEDS):
            augmented = dataset.augmented(Augmentation(seed=0, speeds=speeds), 0)
            started = time.process_time()
            samples = sum(
                augmented[rows].audio.lengths.sum() for rows in np.split(np.arange(FILES), 25)
            )
            rates.append(samples / RATE / (time.process_time() - started))
        return f"audio seconds a CPU second: {rates[0]:,.0f} plain, {rates[1]:,.0f} at {SPEEDS}"

    def padding(self) -> str:
        padding = []
        for speeds in ([1.0], SPEEDS):
            durations = librispeech_like(281_241)  # as many as LibriSpeech trains on
            durations /= Augmentation(seed=0, speeds=speeds).draw_speeds(0, len(durations))
            plan = plan_epoch(durations, batch_duration=600, buckets=30, seed=0, epoch=0)
            padding.append(1 - durations.sum() / sum(len(r) * durations[r].max() for r in plan))
        return f"padding: {padding[0]:.1%} plain, {padding[1]:.1%} at {SPEEDS}"

    def cycles(self) -> str:
        keys = [f"trainer.max_epochs={CYCLES}", "data.num_workers=2", "data.batch_duration=60"]
        keys += ["size=micro"]
        peaks = [Usage(0, 0, 0)] * CYCLES
        with self.training(self.manifest(48), *keys, f"data.augment.speeds={SPEEDS}") as running:
            process, metrics = running
            while process.poll() is None:
                done = sum(not line.endswith(",") for line in logged(metrics))  # validations
                if done < CYCLES:
                    peaks[done] = Usage(*map(max, peaks[done], usage_of(process.pid)))
                time.sleep(0.3)
        rows = [["peak in cycles", "MB", "processes", "open files"]]
        for first in range(0, CYCLES, 4):
            figures = [f"{figure:.0f}" for figure in np.max(peaks[first : first + 4], axis=0)]
            rows.append([f"{first + 1} to {first + 4}", *figures])
        return table(rows)


def logged(metrics: Path) -> list[str]:
    return metrics.read_text().splitlines()[1:] if metrics.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", default=["start-up", "resume", "loader", "padding", "cycles"]
    )
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 1_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shop = Workshop(Path(folder))
        parts = {
            "start-up": lambda: shop.start_up(options.rows),
            "resume": lambda: shop.resume(options.rows[-1]),
            "loader": shop.loader,
            "padding": shop.padding,
            "cycles": shop.cycles,
        }
        if unknown := set(options.parts) - parts.keys():
            parser.error(f"there is no part {unknown.pop()}")
        for part in options.parts:
            print(parts[part](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
