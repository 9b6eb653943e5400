import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from asrkit.losses import transducer_loss
from asrkit.losses.transducer.backend import select_backend
from asrkit.threads import map_on_threads
from tests.losses.reference import assert_agree, fused, random_case, reference


def on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize("sizes", [[(20, 9), (0, 3), (11, 14)], [(1, 20)], [(1, 0)]])
def test_shards_agree_with_one_thread_and_repeat_exactly(use_shards, threads, sizes):
    case = random_case(sizes)
    use_shards(1)
    serial = fused(case, dropout=0.2)
    use_shards(threads)
    split = fused(case, dropout=0.2)
    assert_agree(split, serial, 1e-6)
    assert all(map(torch.equal, fused(case, dropout=0.2), split))


def test_the_order_in_which_shards_run_does_not_matter(use_shards, monkeypatch):
    """It would if two shards added to one row, and then threads would race."""

    def run_backwards(work, shards):
        return [map_on_threads(work, [shard])[0] for shard in reversed(shards)][::-1]

    use_shards(7)
    case = random_case([(5, 20), (4, 13)])
    expected = fused(case)
    monkeypatch.setattr(select_backend(torch.device("cpu")), "run_shards", run_backwards)
    assert all(map(torch.equal, fused(case), expected))


def test_shards_work_in_inference_mode(use_shards):
    use_shards(2)
    case = random_case()
    with torch.inference_mode():
        losses = transducer_loss(*case.inputs, *case.integers)
    torch.testing.assert_close(losses, reference(case)[0].float())


@pytest.mark.parametrize("threads", [2, 3])
def test_the_pool_follows_torchs_thread_count_and_leaves_it_alone(use_shards, threads):
    use_shards(threads)
    together = threading.Barrier(threads, timeout=30)

    def count_threads(_):
        together.wait()
        return torch.get_num_threads()

    assert map_on_threads(count_threads, range(threads)) == [1] * threads
    assert torch.get_num_threads() == on_new_thread(torch.get_num_threads) == threads


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, autograd refuses to be forked")
def test_the_pool_survives_fork(use_shards):
    use_shards(2)
    case = random_case()
    expected = fused(case)

    def child():
        # GNU OpenMP hangs on the thread that forked, whatever torch operation reaches it.
        assert_agree(on_new_thread(fused, case), expected)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
