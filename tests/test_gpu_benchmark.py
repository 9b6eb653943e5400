"""`python -m benchmarks.gpu`, rehearsed on the CPU."""

import importlib.util
import os
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from itertools import pairwise

import pytest
import torch

from benchmarks.gpu.processes import run_in_turn
from benchmarks.gpu.workload import workloads
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's /proc")

HIDDEN = ["hydra", "jiwer", "lhotse", "librosa", "nemo", "numba", "omegaconf", "rapidfuzz"]
HIDDEN += ["psutil", "sentencepiece", "soundfile", "soxr"]
OWN = {"asrkit", "asrkit-compiled"}
PEERS = {f"transformers-{x}{y}" for x in ("sdpa", "plain") for y in ("", "-compiled")}


def tables(output):
    """Each table's rows, by its title."""
    parts, found = output.split("\n\n"), {}
    for title, part in pairwise(parts):
        if part.startswith("|"):
            head, _, *rows = ([*map(str.strip, x.split("|")[1:-1])] for x in part.splitlines())
            found[title.partition(".")[0]] = [dict(zip(head, row, strict=True)) for row in rows]
    return found


def test_the_rehearsal_times_every_side(tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({HIDDEN}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--rehearse"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    found = tables(result.stdout)

    speeds = {(x["head"], x["optim"], x["side"]): float(x["audio s/s"]) for x in found["Training"]}
    with_transducer = OWN | PEERS if importlib.util.find_spec("torchaudio") else OWN
    assert speeds.keys() == {
        *(("ctc", "adamw", side) for side in OWN | PEERS),
        *(("transducer", "adamw", side) for side in with_transducer),
        *(("transducer", "muon", side) for side in OWN),
    }
    unfinished = {x["side"] for x in found.get("Not finished", []) if "torchaudio" in x["why"]}
    assert unfinished == PEERS - with_transducer

    [ctc] = [x for x in found["asrkit's fastest side beside each peer's"] if x["head"] == "ctc"]
    ours, theirs = (max(speeds["ctc", "adamw", side] for side in x) for x in (OWN, PEERS))
    assert speeds["ctc", "adamw", ctc["peer"]] == theirs
    low, high = (ours - 1) / (theirs + 1), (ours + 1) / max(theirs - 1, 0.01)  # they are rounded
    assert low - 0.01 <= float(ctc["faster"].removesuffix("x")) <= high + 0.01

    decoders = {x["side"] for x in found["Decoding"]}
    assert decoders == {"asrkit-greedy", "asrkit-greedy-graphs", "transformers-greedy"}
    assert [x["path"] for x in found["The encoder's two passes"]] == ["kernels", "plain"]
    assert found["Profile of tiny, 2 x 1 s, transducer, adamw, asrkit-compiled"]


@pytest.mark.slow
def test_each_decoder_emits_about_as_many_tokens_as_speech_has():
    from benchmarks.gpu import in_asrkit, in_transformers  # which takes seconds

    [work] = workloads([], rehearsal=True)
    work = replace(work, batches={"long": (16, 16.0)})
    audio, tokens = work.data("long", 0.5)  # not the audio on which the weights were set
    for system in (in_asrkit.decoding(work, graphs=True), in_transformers.decoding(work)):
        with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            assert 0.5 < system.on(audio, tokens)() / tokens.values.numel() < 2


@dataclass
class Stumbling:
    how: str

    def prepare(self):
        if self.how == "raises":
            raise ValueError("no compiler")

    def run(self):
        yield ("first",)
        if self.how == "dies":
            os._exit(3)
        if self.how == "hangs":
            time.sleep(60)
        yield ("second",)


@pytest.mark.slow
def test_a_side_that_fails_keeps_its_results_and_the_others_go_on():
    tasks = [*map(Stumbling, ["raises", "hangs", "dies", "works", "works", "works", "works"])]
    outcomes = run_in_turn(tasks, time.monotonic() + 10, "fork")
    assert outcomes == [
        ([], "ValueError: no compiler"),
        ([("first",)], "out of time while running: try --only or --minutes"),
        ([("first",)], "its process ended with code 3 while running"),
        *4 * [([("first",), ("second",)], "")],
    ]
