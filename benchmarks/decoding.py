"""Decoding on the CPU beside NeMo, which it installs in an environment of its own.

    python -m benchmarks.decoding MODEL.nemo DATA [--threads N] [--copies N]

Both sides turn the same waveforms into text with the transducer head. Each tries several batch
sizes on them in order of length and keeps its best, and then they take turns. A cold start is a
new process that transcribes one file.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import torch

import asrkit
from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus
from benchmarks.measure import seconds, table
from benchmarks.peers import need_nemo

CPU, RATE = torch.device("cpu"), 16000
BATCH_SIZES = (8, 32, 96, 256)
NEMO_FROM_COLD = """
import sys
from nemo.collections.asr.models import ASRModel
print(ASRModel.restore_from(sys.argv[1]).transcribe([sys.argv[2]])[0].text)
"""
Job = Callable[[], list[str]]


def own_jobs(model: str, clips: list[np.ndarray], beam: int) -> list[Job]:
    recognizer = asrkit.load(model, device="cpu", beam=beam)

    def transcribe(size: int) -> list[str]:
        recognizer.batch_duration = size * np.mean([*map(len, clips)]) / RATE
        return [result.text for result in recognizer.transcribe(clips, sample_rate=RATE)]

    return [partial(transcribe, size) for size in BATCH_SIZES]


def nemo_jobs(model: str, clips: list[np.ndarray], beam: int) -> list[Job]:
    from nemo.collections.asr.models import ASRModel
    from omegaconf import OmegaConf

    nemo = ASRModel.restore_from(model).eval()
    strategy = {"strategy": "greedy_batch"}
    if beam > 1:
        strategy = {
            "strategy": "malsd_batch",
            "beam": {"beam_size": beam, "return_best_hypothesis": True},
        }
    nemo.change_decoding_strategy(
        OmegaConf.merge(OmegaConf.to_container(nemo.cfg.decoding), strategy), verbose=False
    )

    def transcribe(size: int) -> list[str]:
        return [result.text for result in nemo.transcribe(clips, batch_size=size, verbose=False)]

    return [partial(transcribe, size) for size in BATCH_SIZES]


def fastest(jobs: list[Job]) -> Job:
    jobs[1]()
    return jobs[int(np.argmin(seconds(CPU, 1, *jobs)))]


def cold_starts(model: str, clip: np.ndarray) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        soundfile.write(path := Path(folder) / "clip.wav", clip, RATE)
        commands = ["-m", "asrkit", "transcribe", model, path], ["-c", NEMO_FROM_COLD, model, path]
        run = partial(subprocess.run, check=True, capture_output=True)
        return seconds(CPU, 2, *(partial(run, [sys.executable, *words]) for words in commands))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL.nemo")
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--copies", type=int, default=3, help="of DATA")
    options = parser.parse_args()
    need_nemo("benchmarks.decoding")
    torch.set_num_threads(options.threads)
    utterances = sorted([*open_corpus(options.data)] * options.copies, key=lambda u: -u.duration)
    clips, texts = [load_audio(u, RATE) for u in utterances], [u.text for u in utterances]
    audio = f"{sum(map(len, clips)) / RATE:.0f} s of audio"
    print(f"torch {torch.__version__}, threads: {options.threads}, {audio}\n")
    rows = [["case", "s", "NeMo s", "faster", "WER", "NeMo WER"]]

    def add(case: str, times: list[float], rates: list[str]) -> None:
        rows.append([case, *(f"{x:.2f}" for x in times), f"{times[1] / times[0]:.2f}x", *rates])

    for case, beam in (("greedy", 1), ("beam 4", 4)):
        jobs = [fastest(side(options.model, clips, beam)) for side in (own_jobs, nemo_jobs)]
        add(case, seconds(CPU, 4, *jobs), [f"{jiwer.wer(texts, job()):.1%}" for job in jobs])
    add("cold start", cold_starts(options.model, clips[0]), ["-", "-"])
    print(table(rows))


if __name__ == "__main__":
    main()
