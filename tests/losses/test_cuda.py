"""The CUDA back end without a GPU. The other loss tests run its kernels too, as `host`."""

import math
import mmap
import sys

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from asrkit.kernels.dropout import Dropout
from asrkit.losses import transducer_loss
from asrkit.losses.transducer.backend import select_backend
from asrkit.losses.transducer.cuda.backend import MAX_DIAGONAL_BLOCK, CudaBackend
from asrkit.losses.transducer.lattice import Cells, Lattices
from asrkit.losses.transducer.primitives import NORM, NUM_SCORES, Gradients, Joint
from tests.kernels.host.build import HostLauncher
from tests.losses.reference import assert_agree, fused, random_case, reference


@pytest.mark.parametrize(("width", "vocabulary"), [(1, 1), (8, 7), (136, 8), (640, 1024)])
def test_rows_of_any_length(host_backend, width, vocabulary):
    case = random_case([(6, 4), (3, 2)], width, vocabulary)
    assert_agree(fused(case, backend=host_backend, dropout=0.1), reference(case, dropout=0.1))


def test_a_diagonal_longer_than_a_block(host_backend):
    frames, states = MAX_DIAGONAL_BLOCK + 14, MAX_DIAGONAL_BLOCK + 5
    scores = -torch.rand(frames * states, NUM_SCORES, generator=torch.Generator().manual_seed(0))
    lattices = Lattices(np.array([frames]), np.array([states]))
    actual, expected = (
        select_backend(scores.device, name).lattice(scores, lattices)
        for name in (host_backend, "torch")
    )
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=1e-5)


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
