"""`asrkit.train` and `asrkit.finetune`, as a notebook calls them."""

import logging
import os
import signal
import threading
import warnings

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

import asrkit
from asrkit.checkpoint.load import load_bundle
from tests.helpers import metrics, saved_state, snapshot
from tests.processes import start_server


def process_state():
    signals = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
    loggers = [logging.getLogger(name) for name in ("", "asrkit", "pytorch_lightning")]
    return {
        "handlers": [signal.getsignal(number) for number in signals],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "filters": list(warnings.filters),
        "environment": dict(os.environ),
        "loggers": [(x.level, x.propagate, list(x.handlers)) for x in loggers],
        "random": torch.get_rng_state().tolist(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "folder": os.getcwd(),  # noqa: PTH109
    }


def at_step(step, action):
    def act(trainer, *_):
        if trainer.global_step == step:
            action()

    return LambdaCallback(on_train_batch_end=act)


def test_python_and_the_command_line_train_alike(train, keys, tmp_path):
    train(f"run_dir={tmp_path / 'command'}")
    before = process_state()
    run = asrkit.train(keys("trainer.deterministic=true"))
    assert process_state() == before
    assert (run.run_dir, run.step) == (tmp_path / "run", 4)
    assert run.best_model == run.run_dir / "best.safetensors"
    last = {name: float(x) for name, x in metrics(run.run_dir)[-1].items() if x and name != "step"}
    assert run.metrics == last
    assert {"val/wer", "val/loss", "train/grad_norm", "train/memory_gb"} < last.keys()
    assert run.best_model.read_bytes() == (tmp_path / "command/best.safetensors").read_bytes()
    assert asrkit.train(keys("trainer.deterministic=true")) == run


def test_finetune_takes_a_dict_and_a_run(keys, speech, tmp_path):
    first = asrkit.train(keys())
    overrides = {"data.train": speech, "data.val": [speech], "run_dir": tmp_path / "${tuned} a=b"}
    overrides |= {"trainer.max_steps": 2, "loss.backend": "torch", "data.num_workers": 0}
    overrides |= {"data.batch_duration": 120}  # an epoch of one step
    tuned = asrkit.finetune(first.run_dir, overrides | {"finetune.freeze": ["encoder"]})
    assert (tuned.step, tuned.run_dir) == (2, overrides["run_dir"])
    assert [row["step"] for row in metrics(tuned.run_dir) if row["val/wer"]] == ["0", "1", "2"]


def fail():
    raise ZeroDivisionError("a fault of the user's own")


@pytest.mark.parametrize(
    ("action", "raised"),
    [
        (fail, ZeroDivisionError),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        (lambda: signal.raise_signal(signal.SIGTERM), asrkit.Preempted),
    ],
    ids=["error", "ctrl-c", "sigterm"],
)
def test_a_stop_is_an_exception_and_the_next_call_resumes(keys, action, raised):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    before = process_state()
    with pytest.raises(raised):
        asrkit.train(keys(), callbacks=[at_step(2, action)])
    assert process_state() == before
    assert asrkit.train(keys()).step == 4


def test_bad_input_raises_and_writes_nothing(keys, tmp_path):
    before = process_state()
    for overrides, objects, phrase in [
        (keys("data.batch_size=3"), {}, "data.batch_duration"),
        (keys("data.val=[]"), {}, "data.val"),
        (keys(), {"callbacks": [LambdaCallback]}, "not a pytorch_lightning Callback"),
        (keys(), {"loggers": ["wandb"]}, "not a pytorch_lightning Logger"),
        (keys(), {"loss_terms": {"mine": 1.0}}, "mine cannot be"),
    ]:
        with pytest.raises(asrkit.UserError, match=phrase):
            asrkit.train(overrides, **objects)
    assert process_state() == before
    assert not snapshot(tmp_path)


def test_a_thread_can_train(keys):
    results = []
    thread = threading.Thread(target=lambda: results.append(asrkit.train(keys())))
    thread.start()
    thread.join()
    assert results[0].step == 4


def test_several_ranks_return_one_result_or_raise(keys, capfd, caplog):
    start_server()
    before = process_state()
    with pytest.raises(asrkit.JobFailed, match="a fault of the user's own"):
        asrkit.train(keys("trainer.devices=2"), callbacks=[at_step(2, fail)])
    term = {"norm": (0.1, lambda forward, batch, step: forward.encoded.values.square().sum())}
    with pytest.raises(asrkit.UserError, match="its loss_terms were none"):
        asrkit.train(keys("trainer.devices=2"), loss_terms=term)
    capfd.readouterr()
    with caplog.at_level("WARNING", "asrkit"):
        assert asrkit.train(keys("trainer.devices=2")).step == 4
    assert "Resuming" not in capfd.readouterr().err
    assert process_state() == before


class Durations(torch.nn.Module):
    """A loss term with parameters of its own."""

    def __init__(self):
        super().__init__()
        self.output = torch.nn.Linear(16, 1)
        torch.nn.init.ones_(self.output.weight)
        torch.nn.init.zeros_(self.output.bias)

    def forward(self, forward, batch, step):
        guess = self.output(forward.encoded.values[:, 0]).squeeze(1)
        return (guess - batch.audio.lengths / 16000).square().sum()


def test_a_loss_term_is_logged_trained_and_resumed_exactly(keys, tmp_path):
    def run(name, steps, weight=0.5):
        overrides = f"run_dir={tmp_path / name}", f"trainer.max_steps={steps}"
        terms = {"duration": (weight, term := Durations())}
        result = asrkit.train(
            keys(*overrides, "schedule=noam", "schedule.warmup=2"), loss_terms=terms
        )
        return result, term.output.weight, load_bundle(result.run_dir / "last.ckpt").model

    result, whole, model = run("whole", 4)
    assert not whole.eq(1).any()
    heads = 0.7 * result.metrics["train/transducer_loss"] + 0.3 * result.metrics["train/ctc_loss"]
    expected = heads + 0.5 * result.metrics["train/duration_loss"]
    assert result.metrics["train/loss"] == pytest.approx(expected, rel=1e-5)
    run("resumed", 2)
    with pytest.raises(asrkit.UserError, match=r"were \{'duration': 0.5\}"):
        run("resumed", 4, weight=0.6)
    assert saved_state(tmp_path / "resumed")["step"] == 2
    _, resumed, other = run("resumed", 4)
    assert resumed.equal(whole)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), atol=0, rtol=0)
