"""The CUDA kernels under ThreadSanitizer and AddressSanitizer, on asrkit's own launches."""

import ctypes
import os
import subprocess
from dataclasses import replace

import pytest
import torch

from asrkit.losses import ctc_cuda
from asrkit.losses.otc import cuda as otc
from asrkit.losses.transducer.backend import LOADERS
from asrkit.losses.transducer.cuda import source as transducer
from asrkit.losses.transducer.cuda.backend import CudaBackend
from asrkit.nn import ConformerEncoder, Padded
from asrkit.nn.cuda import block, subsampling
from tests.kernels.host.build import PROGRAMS, HostLauncher, build, kernels_on_the_cpu
from tests.losses import otc_reference
from tests.losses.reference import fused, random_case

# Rows and lattices that end inside a pack, a warp and a block, and some that span several blocks.
SHAPES = [([(37, 35), (0, 2), (1, 0)], 5, 3), ([(5, 3)], 300, 300)]
RUNTIMES = {"thread": "libtsan.so", "address": "libasan.so"}
OPTIONS = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0"}
SLOW = pytest.mark.slow


class RecordingLauncher(HostLauncher):
    """Keeps each launch, with the bytes of its arguments, in the format that replay.cpp reads."""

    def __init__(self, library):
        super().__init__(library)
        self.launches = []

    def launch(self, kernel, grid, block, *arguments):
        record = " ".join(map(str, [kernel, *grid, *block, len(arguments)])).encode()
        for x in arguments:
            is_tensor = isinstance(x, torch.Tensor)
            data = ctypes.string_at(x.data_ptr(), x.nbytes) if is_tensor else bytes(self._to_c(x))
            record += b" %d %d:%b" % (is_tensor, len(data), data)
        self.launches.append(record)
        super().launch(kernel, grid, block, *arguments)


@pytest.fixture(scope="module")
def launches(host_library):
    """Those of the self-test in every number format, an RNN-T, a TDT, OTC and an encoder."""
    launcher = RecordingLauncher(host_library)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(LOADERS, "recorded", lambda device: CudaBackend(launcher))
        for durations in ((), (0, 1, 3)):
            for shape in SHAPES:
                case = random_case(*shape, durations=durations)
                fused(case, backend="recorded", durations=durations, dropout=0.1)
    # The last utterance has the most frames, and its states span several warps.
    batch = otc_reference.random_batch(1, frames=(0, 1, 5, 35), words=(0, 2, 1, 6))
    otc_reference.results(*batch, otc.CudaBackend(launcher))
    with kernels_on_the_cpu(lambda _: launcher):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            train_an_encoder(dtype)
    kernels = {kernel for program in PROGRAMS for kernel in program.kernels}
    assert {record.split()[0].decode() for record in launcher.launches} == kernels
    return launcher.launches


def train_an_encoder(dtype):
    """In float32, the batch spans several tiles of each kind, and ends inside one."""
    frames = 261 if dtype == torch.float32 else 21
    encoder = ConformerEncoder(input_dim=9, dim=8, layers=1, heads=2, contexts=[[3, 2]])
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        features = Padded.stack([torch.randn(n, 9) for n in (5, frames)])
        x = subsampling.fused_forward(encoder.subsample, features)
        states = block.fused_forward(encoder.blocks[0], x.values, encoder.describe(x.mask()))
    tokens = Padded.stack([torch.tensor([1, 2]), torch.arange(frames // 14) % 7])
    ctc_cuda.cuda_ctc_loss(x.with_values(states.log_softmax(-1)), tokens).sum().backward()


def replay(launches, sanitizer, folder, **options):
    command = ["g++", f"-print-file-name={RUNTIMES[sanitizer]}"]
    if not subprocess.check_output(command).startswith(b"/"):
        pytest.skip(f"it needs GCC's {RUNTIMES[sanitizer]}")
    program = build("replay.cpp", folder / "replay", f"-fsanitize={sanitizer}", "-O0", **options)
    # The sanitizers cannot map their memory where addresses are randomised widely.
    result = subprocess.run(
        ["setarch", "-R", program],
        input=b"\n".join(launches),
        env=os.environ | OPTIONS,
        capture_output=True,
        timeout=600,
    )
    return result.returncode, result.stdout.decode(), result.stderr.decode()


@pytest.mark.parametrize("sanitizer", RUNTIMES)
def test_the_kernels_are_clean(launches, tmp_path, sanitizer):
    assert replay(launches, sanitizer, tmp_path) == (0, f"{len(launches)}\n", "")


@pytest.mark.parametrize(
    ("sanitizer", "program", "kernel", "removed"),
    [
        ("thread", ctc_cuda.PROGRAM, "ctc_alpha_beta", "__syncthreads();"),
        ("address", subsampling.PROGRAM, "later_stage<Float32>", " && f < bands"),
        pytest.param("thread", otc.PROGRAM, "otc_alpha_beta", "__syncthreads();", marks=SLOW),
        pytest.param("thread", otc.PROGRAM, "otc_viterbi", "\n    __syncthreads();", marks=SLOW),
        pytest.param("address", otc.PROGRAM, "otc_entries", "state >= own.stop || ", marks=SLOW),
        pytest.param("thread", transducer.PROGRAM, "alpha_beta", "__syncthreads();", marks=SLOW),
        pytest.param(
            "address", transducer.PROGRAM, "scatter<Float32>", "row + 1 == stop || ", marks=SLOW
        ),
    ],
)
def test_a_removed_guard_is_caught(launches, tmp_path, sanitizer, program, kernel, removed):
    text = program.source.read_text()
    assert removed in text
    (source := tmp_path / "kernels.cu").write_text(text.replace(removed, ""))
    programs = [replace(program, source=source, kernels=(kernel,))]
    _, _, report = replay(launches, sanitizer, tmp_path, programs=programs)
    assert {"thread": "data race", "address": "heap-buffer-overflow"}[sanitizer] in report
    assert kernel in report
