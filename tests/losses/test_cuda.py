"""The CUDA back end without a GPU. The other loss tests run its kernels too, as `host`."""

import math
import mmap
import os
import re
import subprocess
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from asrkit.losses import transducer_loss
from asrkit.losses.transducer.cuda.backend import CudaBackend
from asrkit.losses.transducer.cuda.source import KERNELS, SOURCE, compile_kernels
from asrkit.losses.transducer.dropout import Dropout
from asrkit.losses.transducer.lattice import Cells
from asrkit.losses.transducer.primitives import NORM, Gradients, Joint
from tests.helpers import ROOT
from tests.losses.host.build import HostLauncher, build_library
from tests.losses.reference import assert_agree, fused, random_case, reference

# Rows and lattices that end inside a pack, a warp and a block, and some that span several blocks.
SANITIZED_RUN = """
import sys, torch
from tests.losses.host.build import offer_as_backend
from tests.losses.reference import fused, random_case
offer_as_backend(sys.argv[1])
for durations in ((), (0, 1, 3)):
    for sizes, width, vocabulary in (([(37, 35), (0, 2), (1, 0)], 5, 3), ([(5, 3)], 300, 300)):
        case = random_case(sizes, width, vocabulary, durations=durations)
        fused(case, backend="host", durations=durations, dropout=0.1)
print("finished")
"""


@pytest.mark.parametrize("architecture", [75, 80, 86, 87, 89, 90, 100, 103, 120])
def test_nvrtc_compiles_every_kernel_with_no_spills(nvrtc, architecture):
    # NVRTC has no report to give for what it finds in its cache.
    compiled = compile_kernels(architecture, "--ptxas-options=-v", "--no-cache")
    assert compiled.image.startswith(b"\x7fELF")
    assert "warning" not in compiled.log
    uses = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", compiled.log)
    assert uses == ["0"] * 3 * len(KERNELS)


def test_a_gpu_newer_than_nvrtc_gets_ptx_with_vector_loads(nvrtc):
    ptx = compile_kernels(990).image.decode()
    for kernel in re.split(r"\.entry ", ptx)[1:]:
        if re.match(r"_Z\d+(gather|score|softmax_gradient)", kernel):
            assert re.search(r"ld\.global\S*\.v4\.\w32", kernel), kernel[:40]
    assert ptx.count(".entry ") == len(KERNELS)


def sanitized_run(sanitizer, folder, old="", new=""):
    """The real launcher and driver, around a build of the kernels with `old` changed to `new`."""
    runtime = {"thread": "libtsan.so", "address": "libasan.so"}[sanitizer]
    runtime = subprocess.check_output(["g++", f"-print-file-name={runtime}"], text=True).strip()
    if not os.path.isabs(runtime) or sys.platform != "linux":  # noqa: PTH117
        pytest.skip(f"it needs Linux and GCC's {runtime}")
    assert old in SOURCE.read_text()
    (source := folder / "kernels.cu").write_text(SOURCE.read_text().replace(old, new))
    library = build_library(folder / "kernels.so", f"-fsanitize={sanitizer}", "-g1", source=source)
    environment = {
        "OMP_NUM_THREADS": "1",  # torch's own threads are not instrumented
        "OPENBLAS_NUM_THREADS": "1",
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
    }
    # ThreadSanitizer cannot map its memory where addresses are randomised widely.
    preloaded = ["setarch", "-R", "env", f"LD_PRELOAD={runtime} libstdc++.so.6"]
    return subprocess.run(
        [*preloaded, sys.executable, "-c", SANITIZED_RUN, library],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.mark.parametrize("sanitizer", ["thread", "address"])
@pytest.mark.slow
def test_the_kernels_are_clean_under_a_sanitizer(compiler, tmp_path, sanitizer):
    result = sanitized_run(sanitizer, tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "finished\n", "")


@pytest.mark.slow
def test_a_missing_barrier_is_caught(compiler, tmp_path):
    result = sanitized_run("thread", tmp_path, "__syncthreads();", "")
    assert "ThreadSanitizer: data race" in result.stderr
    assert "alpha_beta" in result.stderr


@pytest.mark.slow
def test_an_overrun_is_caught(compiler, tmp_path):
    result = sanitized_run("address", tmp_path, "row + 1 == stop || ", "")
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
    assert "scatter" in result.stderr


@pytest.mark.parametrize(("width", "vocabulary"), [(1, 1), (8, 7), (136, 8), (640, 1024)])
def test_rows_of_any_length(host_backend, width, vocabulary):
    case = random_case([(6, 4), (3, 2)], width, vocabulary)
    assert_agree(fused(case, backend=host_backend, dropout=0.1), reference(case, dropout=0.1))


def test_a_diagonal_longer_than_a_block(host_backend):
    case = random_case([(270, 260)], width=4, vocabulary=3)
    assert_agree(fused(case, backend=host_backend), fused(case, backend="torch"))


@pytest.mark.parametrize("durations", [(), (0, 1, 2)])
def test_a_step_reads_back_one_result(host_backend, durations):
    """Only the lengths, which are on the host anyway, and one pair of counts become numbers."""
    case, reads = random_case(durations=durations), []
    waits = {"tolist", "item", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"}

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in waits and not any(args[0] is x for x in case.integers[1:]):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    fused(case, backend=host_backend, durations=durations)  # the first call runs the self-test
    inputs = [x.requires_grad_() for x in case.inputs]
    with Watch():
        losses = transducer_loss(*inputs, *case.integers, backend=host_backend, durations=durations)
        losses.grad_fn.apply(case.grad_losses)  # autograd's engine would leave the mode behind
    assert reads == ["tolist"]


def test_a_kernel_is_never_given_a_strided_tensor(host_library):
    with pytest.raises(ValueError, match="contiguous"):
        HostLauncher(host_library).launch("alpha_beta", (1, 1), (32, 1), torch.zeros(4)[::2])


def test_offsets_past_2_to_the_31(host_library):
    """Pages that are never touched take no memory, so the rows can lie very far apart."""
    backend, far, width = CudaBackend(HostLauncher(host_library)), 2**28 + 1, 8

    def sparse(dtype, *shape):
        size = math.prod(shape) * dtype.itemsize
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 * (sys.platform == "linux"))
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
        return torch.frombuffer(pages, dtype=dtype).view(shape)

    side, gradient = (sparse(torch.float32, far + 1, width) for _ in range(2))
    side[far] = torch.arange(width)
    joint = Joint(side, side, None, None, "relu", Dropout(0, 0), blank=7, num_durations=0)
    cells, hidden = Cells(*torch.full((2, 1), far, dtype=torch.int32)), torch.empty(1, width)
    backend.gather(joint, cells, hidden)
    backend.scatter(joint, cells, hidden, Gradients(gradient, gradient, None, None))
    assert gradient[far].equal(4 * side[far])

    logits, scores = sparse(torch.float16, 3, 2**30 + 8), torch.empty(3, 3)
    logits[2, :width] = side[far]
    backend.score(joint, logits, torch.zeros(3, dtype=torch.int32), scores)
    assert scores[2, NORM] == pytest.approx(side[far].logsumexp(0))
