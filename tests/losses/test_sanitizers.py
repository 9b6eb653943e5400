"""The CUDA kernels under ThreadSanitizer and AddressSanitizer, on the back end's own launches."""

import ctypes
import os
import subprocess

import pytest
import torch

from asrkit.losses.transducer.backend import LOADERS
from asrkit.losses.transducer.cuda.backend import CudaBackend
from asrkit.losses.transducer.cuda.source import KERNELS, SOURCE
from tests.losses.host.build import HostLauncher, build
from tests.losses.reference import fused, random_case

# Rows and lattices that end inside a pack, a warp and a block, and some that span several blocks.
SHAPES = [([(37, 35), (0, 2), (1, 0)], 5, 3), ([(5, 3)], 300, 300)]
RUNTIMES = {"thread": "libtsan.so", "address": "libasan.so"}
OPTIONS = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0"}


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
    """Those of the self-test, which has every number format, and of an RNN-T and a TDT."""
    launcher = RecordingLauncher(host_library)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(LOADERS, "recorded", lambda device: CudaBackend(launcher))
        for durations in ((), (0, 1, 3)):
            for shape in SHAPES:
                case = random_case(*shape, durations=durations)
                fused(case, backend="recorded", durations=durations, dropout=0.1)
    assert {record.split()[0].decode() for record in launcher.launches} == {*KERNELS}
    return launcher.launches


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
    ("sanitizer", "kernel", "removed", "finding"),
    [
        ("thread", "alpha_beta", "__syncthreads();", "ThreadSanitizer: data race"),
        ("address", "scatter<Float32>", "row + 1 == stop || ", "heap-buffer-overflow"),
    ],
    ids=["barrier", "bound"],
)
def test_a_removed_guard_is_caught(launches, tmp_path, sanitizer, kernel, removed, finding):
    assert removed in SOURCE.read_text()
    (source := tmp_path / "kernels.cu").write_text(SOURCE.read_text().replace(removed, ""))
    _, _, report = replay(launches, sanitizer, tmp_path, source=source, kernels=[kernel])
    assert finding in report
    assert kernel in report
