"""NVRTC compiles every kernel, which needs no GPU."""

import re

import pytest

from asrkit.kernels.nvrtc import compile_kernels
from asrkit.losses.transducer.cuda import source
from asrkit.nn.cuda import residual
from tests.kernels.host.build import PROGRAMS

BETWEEN = [pytest.param(x, marks=pytest.mark.slow) for x in (80, 86, 87, 89, 100, 103)]


@pytest.mark.parametrize("architecture", [75, 90, 120, *BETWEEN])
def test_no_kernel_spills(nvrtc, architecture):
    for program in PROGRAMS:
        # NVRTC has no report to give for what it finds in its cache.
        compiled = compile_kernels(program, architecture, "--ptxas-options=-v", "--no-cache")
        assert compiled.image.startswith(b"\x7fELF")
        assert "warning" not in compiled.log
        uses = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", compiled.log)
        assert uses == ["0"] * 3 * len(program.kernels), program.source


@pytest.mark.parametrize("program", [source.PROGRAM, residual.PROGRAM], ids=["loss", "residual"])
def test_a_gpu_newer_than_nvrtc_gets_ptx_with_vector_loads(nvrtc, program):
    ptx = compile_kernels(program, 990).image.decode()
    for kernel in re.split(r"\.entry ", ptx)[1:]:
        if re.match(r"_Z\d+(gather|score|softmax_gradient|add_norm|silu)", kernel):
            assert re.search(r"ld\.global\S*\.v4\.\w32", kernel), kernel[:40]
    assert ptx.count(".entry ") == len(program.kernels)
