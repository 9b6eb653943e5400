"""`trainer.max_time` as the only length. The tests are of shapes, and hold at any speed."""

import os
import signal

import pytest
from pytorch_lightning.callbacks import LambdaCallback

import asrkit
from asrkit.training.optim.schedules import Cosine
from asrkit.training.optim.time_budget import TimeBudget
from tests.helpers import assert_refused, metrics, saved_state

EVERY_STEP = "trainer.log_every_n_steps=1", "trainer.limit_val_batches=1"


@pytest.fixture
def timed(keys):
    def make(seconds, *others):
        own = [key for key in keys(*EVERY_STEP) if not key.startswith("trainer.max_steps")]
        return [*own, *others, *([f"trainer.max_time=00:00:00:{seconds}"] if seconds else [])]

    return make


def rates(folder):
    return [float(row["lr"]) for row in metrics(folder) if row["lr"]]


@pytest.mark.parametrize("paces", [(1, 1), (1, 5), (5, 0.2)])
def test_the_rate_follows_the_clock_whatever_the_pace(paces):
    budget, step = TimeBudget(5000), 0
    by_time = Cosine(total_steps=5000, warmup=0.1, floor=0.01)
    while (last := budget.last_step(step)) > step:
        step += 1
        rate = Cosine(total_steps=last, warmup=0.1, floor=0.01)(step)
        assert rate == pytest.approx(by_time(round(budget.spent)), abs=0.02)
        budget.spent += paces[budget.spent > 2000]
    assert 5000 <= budget.spent < 5000 + paces[1]


def test_the_time_adds_up_over_a_preemption_and_the_run_then_stays_finished(timed, tmp_path):
    def preempt(trainer, module, *_):
        if module.time_budget.spent > 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    with pytest.raises(asrkit.Preempted):
        asrkit.train(timed(4), callbacks=[LambdaCallback(on_train_batch_end=preempt)])
    stopped, spent = saved_state(tmp_path / "run"), []
    watch = LambdaCallback(on_train_batch_end=lambda _, x, *a: spent.append(x.time_budget.spent))
    run = asrkit.train(timed(4), callbacks=[watch])
    assert spent[0] >= stopped["time_budget"]["spent"] > 1
    assert [x >= 4 for x in spent] == [False] * (len(spent) - 1) + [True]
    assert (run.finished, saved_state(run.run_dir)["total_steps"]) == (True, run.step)
    assert not (run.run_dir / "unfinished.txt").exists()
    assert metrics(run.run_dir)[-1]["val/wer"]
    assert rates(run.run_dir)[-1] < 0.3 * max(rates(run.run_dir))
    for again in (timed(4), timed(None), timed(4, "data.batch_duration=9")):
        assert asrkit.train(again).step == run.step
    more = int(spent[-1]) + 2
    assert (longer := asrkit.train(timed(more))).step > run.step
    assert asrkit.train(timed(None, f"trainer.max_steps={longer.step + 2}")).step == longer.step + 2


def test_ranks_end_on_the_same_step(on_ranks, timed, tmp_path):
    result = on_ranks(2, "train", *timed(2, "trainer.accumulate_grad_batches=2"))
    assert result.returncode == 0, result.stderr
    state = saved_state(tmp_path / "run")
    assert state["time_budget"]["spent"] >= 2
    assert state["step"] == state["total_steps"]


def test_it_is_the_length_of_fine_tuning_too(cli, arguments, tmp_path):
    own = [
        word for word in arguments("trainer.max_time=00:00:00:01") if word != "trainer.max_steps=4"
    ]
    assert "Time       0:00:01 in all" in cli(*own).stderr
    assert saved_state(tmp_path / "run")["config"]["trainer"]["max_epochs"] is None


def test_it_stays_the_limit_of_one_command_for_a_run_that_has_a_length(timed, tmp_path):
    asrkit.train(timed("00", "experiment=plain"))  # as a run from before such budgets
    assert not asrkit.train(timed("00")).finished
    assert saved_state(tmp_path / "run")["config"]["trainer"]["max_epochs"] == 100


def test_a_scheduler_of_torchs_keeps_its_epochs(cli, timed):
    scheduler = "schedule._target_=torch.optim.lr_scheduler.OneCycleLR"
    assert_refused(cli("train", *timed(1, scheduler, "trainer.max_epochs=null")), "beforehand")
    assert not asrkit.train(timed("00", scheduler)).finished
