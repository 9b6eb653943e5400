"""The ranks share Muon's work, in real processes with gloo."""

import copy
import logging
from unittest.mock import patch

import pytest
import torch
from pytorch_lightning import Callback
from torch import distributed
from torch.utils.flop_counter import FlopCounterMode

import asrkit
from asrkit.distributed.launch import Job, launch
from asrkit.training.optim import muon
from asrkit.training.optim.muon import Muon
from asrkit.training.optim.sharing import share_muon, sharing_ranks
from tests.helpers import PLAIN
from tests.processes import Launched
from tests.training.test_muon import SETTINGS

SHAPES = [(6, 9)] * 12 + [(9, 6)] * 11 + [(4, 4), (5,)]
NEW_NAME = hasattr(distributed, "all_gather_single")
ALL_GATHER = "all_gather_single" if NEW_NAME else "all_gather_into_tensor"


def run_on(count, work, tmp_path):
    job = Job(work, lambda: None, "torch")
    with Launched(lambda: launch(job, {}), tmp_path / "output", count) as launched:
        assert launched.codes() == [0] * count, launched.output
        return launched.output


def new_muon():
    torch.manual_seed(0)
    own = [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    return Muon([{"params": own}], SETTINGS | {"fused": True}, own[:-1])


def stepped(optimizer):
    """The weights and the FLOPs. Step 1 is not finite, and in step 2 a matrix is unused."""
    own = optimizer.param_groups[0]["params"]
    with FlopCounterMode(display=False) as counter:
        for step in range(4):
            for parameter in own:
                parameter.grad = torch.randn_like(parameter) / (step != 1)
            own[3].grad = None if step == 2 else own[3].grad
            optimizer.found_inf = torch.tensor(float(step == 1))
            optimizer.step()
    return torch.cat([x.detach().flatten() for x in own]), counter.get_total_flops()


@pytest.mark.parametrize("count", [2, 3])
def test_each_rank_does_its_share_and_all_take_the_unshared_step(count, tmp_path):
    def work(ranks):
        muon.NUMBERS_AT_ONCE = 7 * 6 * 9  # several stacks of a shape
        alone, all_flops = stepped(new_muon())
        share_muon(optimizer := new_muon(), ranks, distributed.group.WORLD)
        shared, flops = stepped(optimizer)
        torch.testing.assert_close(shared, alone)
        assert all(shared.equal(other) for other in ranks.gather(shared))
        assert 1 <= count * flops / all_flops < 1.1
        assert copy.deepcopy(optimizer).ranks is None

    run_on(count, work, tmp_path)


def test_all_ranks_act_on_what_only_one_has_seen(tmp_path):
    def work(ranks):
        logging.basicConfig(level=logging.INFO, force=True)
        all_gather, delays = getattr(distributed, ALL_GATHER), []

        def shares(trouble, *, on_gpu):
            def troubled(gathered, own, group):
                all_gather(gathered, own, group)
                if ranks.world.rank == 1:
                    trouble(gathered)

            with (
                patch.object(distributed, ALL_GATHER, troubled),
                FlopCounterMode(display=False) as counter,  # a FLOP takes a second
                patch("time.perf_counter", lambda: counter.get_total_flops() + sum(delays)),
            ):
                group = distributed.group.WORLD
                return bool(sharing_ranks(new_muon(), ranks, group, on_gpu=on_gpu))

        def refuse(_):
            raise RuntimeError("no such type")

        assert shares(lambda _: None, on_gpu=True)
        assert not shares(lambda _: delays.append(1e6), on_gpu=True)
        assert shares(lambda _: delays.append(1e6), on_gpu=False)
        assert not shares(lambda gathered: gathered.copy_(gathered.flip(0)), on_gpu=True)
        assert not shares(refuse, on_gpu=True)
        with patch("torch.are_deterministic_algorithms_enabled", lambda: True):
            assert not shares(lambda _: None, on_gpu=True)

    output = run_on(2, work, tmp_path)
    slower, differs, failed = (line for line in output.splitlines() if line.startswith("WARNING"))
    assert ("it took" in slower, "differs" in differs, "no such type" in failed) == (True,) * 3
    assert output.count("shared by 2 ranks") == 2


class Watcher(Callback):
    """Fails unless gradients are views of DDP's buckets, and an unused parameter has none."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradients = [x.grad for x in module.parameters() if x.grad is not None]
        assert len({x.untyped_storage().data_ptr() for x in gradients}) < 3
        self.counts = {*getattr(self, "counts", ()), len(gradients)}

    def on_train_end(self, trainer, module):
        weights = torch.cat([x.detach().flatten() for x in module.parameters()])
        assert weights.equal(module.ranks.gather(weights)[0])
        print("Numbers of gradients:", len(self.counts), flush=True)


def test_two_ranks_resume_exactly_with_blocks_that_no_rank_used(train_arguments, tmp_path):
    keys = "model.encoder.layers=3", "model.encoder.stochastic_depth=0.8", "schedule=noam"
    keys += "schedule.warmup=2", "trainer.accumulate_grad_batches=2", "data.batch_duration=4"
    keys = train_arguments(*keys, "trainer.limit_val_batches=0", "heads=ctc", PLAIN)[1:]

    def work():
        for folder, steps in (("unbroken", 4), ("run", 2), ("run", 4)):
            own = f"run_dir={tmp_path / folder}", f"trainer.max_steps={steps}"
            asrkit.train([*keys, *own], callbacks=[Watcher()])

    with Launched(work, tmp_path / "output", 2) as job:
        assert job.codes() == [0, 0], job.output
    assert job.output.count("Muon's step is shared by 2 ranks") == 3
    assert "Numbers of gradients: 2" in job.output
    resumed, unbroken = (tmp_path / x / "last.safetensors" for x in ("run", "unbroken"))
    assert resumed.read_bytes() == unbroken.read_bytes()
