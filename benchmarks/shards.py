"""Parquet and WebDataset shards, beside plain files and beside `datasets` and lhotse.

    python -m benchmarks.shards DATA [--rows SMALL LARGE]

DATA is written as 16 kHz FLAC: as files, by `datasets`, by `webdataset`, and as Shar. One core then
turns each into padded batches. asrkit follows a shuffled epoch, with an empty cache of shards each
time; the peers stream in order, which is their fastest. `datasets` needs torchcodec and
FFmpeg's libraries. Then clips of a tenth of a second are indexed, in two numbers of rows.
"""

import argparse
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import soundfile
import torch
import webdataset
from lhotse import CutSet
from more_itertools import chunked, consume

from asrkit.data.audio.loading import load_audio
from asrkit.data.augment import Augmentation
from asrkit.data.dataset import SpeechDataset, batch_loader
from asrkit.data.index import open_corpus
from asrkit.data.sampling.epochs import Epochs
from asrkit.data.sampling.prefetch import Prefetching
from asrkit.data.sampling.windows import TRAINING_SHARE
from asrkit.data.shar import write_shar
from asrkit.data.storage.cache import current_cache
from asrkit.types import Padded
from benchmarks.measure import seconds, table

RATE, BATCH_SECONDS, REPEATS = 16000, 120, 5
ROWS_A_GROUP, ROWS_A_FILE = 100, 1000  # as `datasets` and `asrkit shard` choose them
INDEXING = """
import re, sys, time
from pathlib import Path
import pyarrow.parquet
from asrkit.data.index import open_corpus
def field(file, name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self", file).read_text())[1])
open_corpus(sys.argv[2])  # so that every import is done
Path("/proc/self/clear_refs").write_text("5")
memory, read, started = field("status", "VmRSS"), field("io", "rchar"), time.perf_counter()
open_corpus(sys.argv[1])
taken, read = time.perf_counter() - started, field("io", "rchar") - read
print(taken, 1024 * (field("status", "VmHWM") - memory), read)
"""
Clip = tuple[bytes, float, str]  # FLAC, its seconds and its text


def as_clip(samples: np.ndarray, text: str) -> Clip:
    soundfile.write(flac := io.BytesIO(), samples.clip(-1, 1), RATE, format="FLAC")
    return flac.getvalue(), len(samples) / RATE, text


def write_forms(clips: list[Clip], folder: Path, *, durations: bool = True) -> dict[str, Path]:
    """By format, its DATA."""
    for name in ("files", "parquet", "webdataset"):
        (folder / name).mkdir(parents=True)
    manifest = folder / "files" / "all.jsonl"
    for number, own in enumerate(chunked(enumerate(clips), ROWS_A_FILE)):
        rows = []
        tar = webdataset.TarWriter(str(folder / "webdataset" / f"{number:05}.tar"))
        with tar, manifest.open("a") as lines:
            for row, (flac, duration, text) in own:
                labels = {"text": text} | ({"duration": duration} if durations else {})
                (folder / "files" / f"{row}.flac").write_bytes(flac)
                print(json.dumps({"audio_filepath": f"{row}.flac", **labels}), file=lines)
                tar.write({"__key__": str(row), "flac": flac, "json": labels})
                rows.append({"audio": {"bytes": flac, "path": f"{row}.flac"}, **labels})
        part = datasets.Dataset.from_list(rows).cast_column("audio", datasets.Audio(decode=False))
        part.to_parquet(folder / "parquet" / f"{number:05}.parquet", batch_size=ROWS_A_GROUP)
    return {"files": manifest, "Parquet": folder / "parquet", "WebDataset": folder / "webdataset"}


def with_asrkit(data: Path) -> Callable[[], None]:
    dataset = SpeechDataset([open_corpus(data)], sample_rate=RATE)
    epochs = Epochs(
        dataset=dataset,
        usable=[np.arange(len(dataset))],
        passes=np.ones(1),
        augmentation=Augmentation(seed=0),
        batch_duration=BATCH_SECONDS,
        batch_tokens=10**6,
        buckets=30,
        seed=0,
    )
    plan = epochs.request(0).plan()

    def load() -> None:
        shutil.rmtree(current_cache().folder, ignore_errors=True)
        batches = Prefetching(batch_loader(dataset, plan), epochs.sharded, plan, 1, TRAINING_SHARE)
        assert sum(map(len, batches)) == len(dataset)

    return load


def with_peers(form: str, data: Path, rows_a_batch: int) -> dict[str, Callable[[], None]]:
    def batched(clips: Callable[[], Iterable[Any]]) -> Callable[[], None]:
        tensors = partial(map, lambda samples: torch.as_tensor(samples).flatten())
        return lambda: consume(map(Padded.stack, chunked(tensors(clips()), rows_a_batch)))

    if form == "Shar":
        return {"lhotse": batched(lambda: (x.load_audio() for x in CutSet.from_shar(in_dir=data)))}
    files, column = [*map(str, sorted(data.iterdir()))], "audio" if form == "Parquet" else "flac"
    rows = datasets.load_dataset(form.lower(), data_files=files, split="train", streaming=True)
    encoded, decoded = (rows.cast_column(column, datasets.Audio(decode=x)) for x in (False, True))

    def by_soundfile() -> Iterator[np.ndarray]:
        return (soundfile.read(io.BytesIO(x[column]["bytes"]), dtype="float32")[0] for x in encoded)

    def by_lhotse() -> Iterator[np.ndarray]:
        return (x.load_audio() for x in CutSet.from_huggingface_dataset(rows, audio_key=column))

    peers = {"datasets, decoding with soundfile": by_soundfile, "lhotse": by_lhotse}
    peers["datasets"] = lambda: (x[column].get_all_samples().data for x in decoded)
    return {name: batched(clips) for name, clips in peers.items()}


def delivery(clips: list[Clip], folder: Path) -> str:
    forms = write_forms(clips, folder) | {"Shar": folder / "shar"}
    forms["Shar"].mkdir()
    consume(write_shar(open_corpus(forms["files"]), forms["Shar"], ROWS_A_FILE))
    total, jobs = sum(duration for _, duration, _ in clips), {}
    for form, data in forms.items():
        jobs[form, "asrkit"] = with_asrkit(data)
        if form != "files":
            peers = with_peers(form, data, round(BATCH_SECONDS * len(clips) / total))
            jobs |= {(form, name): job for name, job in peers.items()}
    times = seconds(torch.device("cpu"), REPEATS, *jobs.values())
    rows = [
        [*key, f"{total / x:,.0f}", f"{times[0] / x:.2f}"]
        for key, x in zip(jobs, times, strict=True)
    ]
    return table([["form", "read by", "audio seconds a second", "x files"], *rows])


def index(data: Path, warm_up: Path) -> list[float]:
    """In a new process: its seconds, the rise of its peak memory, and the bytes that it read."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", INDEXING, data, warm_up]
        printed = subprocess.check_output(command, env=os.environ | {"ASRKIT_CACHE": cache})
    return [*map(float, re.split(r"\s+", printed.decode().strip()))]


def indexing(clips: list[Clip], sizes: list[int], folder: Path) -> str:
    short = as_clip(soundfile.read(io.BytesIO(clips[0][0]))[0][RATE : RATE + RATE // 10], "")[:2]
    corpora = {size: [(*short, clips[n % len(clips)][2]) for n in range(size)] for size in sizes}
    rows = [["form", "durations", *(f"s, {n:,} rows" for n in sizes), "ratio"]]
    rows[0] += [*(f"MB, {n:,} rows" for n in sizes), "of DATA's bytes, read"]
    for stated in (True, False):
        write = partial(write_forms, durations=stated)
        warm_up, whole = write(clips[:2], folder / "warm-up"), write(clips, folder / "whole")
        sized = [write(own, folder / str(size)) for size, own in corpora.items()]
        for form in whole:
            (small, less, _), (large, more, _) = (index(x[form], warm_up[form]) for x in sized)
            share = index(whole[form], warm_up[form])[2] / sum(len(flac) for flac, *_ in clips)
            figures = f"{small:.2f} {large:.2f} {large / small:.1f} {less / 1e6:.0f}"
            figures += f" {more / 1e6:.0f} {share:.1%}"
            rows.append([form, "given" if stated else "measured", *figures.split()])
        shutil.rmtree(folder)
    return table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--rows", nargs=2, type=int, default=[20_000, 200_000])
    parser.add_argument("--only", choices=["delivery", "indexing"])
    options = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # also for whatever it starts
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it would report each use
    clips = [as_clip(load_audio(x, RATE), x.text) for x in open_corpus(options.data)]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ASRKIT_CACHE"] = folder
        if options.only != "indexing":
            print(delivery(clips, Path(folder, "delivery")), end="\n\n", flush=True)
        if options.only != "delivery":
            print(indexing(clips, options.rows, Path(folder, "indexing")))


if __name__ == "__main__":
    main()
