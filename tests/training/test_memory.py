import re

import pytest

from asrkit.training.memory.probe import Shape, at_its_costliest, made_up
from tests.helpers import PLAIN, assert_refused, micro_model, run_process, saved_state

SMALL = "model.features._target_=tests.training.parts.SmallMemory"


@pytest.fixture
def large(speech, tmp_path):
    """Enough speech that memory, and not the steps in an epoch, limits the batches."""
    (manifest := tmp_path / "large.jsonl").write_text(speech.read_text() * 30)
    return f"data.train={manifest}"


@pytest.mark.parametrize(("room", "calls", "started"), [(8, 999, False), (14, 4, True)])
def test_a_lack_of_memory_gives_the_shape_and_a_size_that_then_fits(
    train, monkeypatch, tmp_path, room, calls, started
):
    monkeypatch.setenv("ROOM", str(room))
    monkeypatch.setenv("CALLS", str(calls))
    refused = train(SMALL, "trainer.max_steps=12")
    assert_refused(refused, "Out of memory on cpu", "would fit")
    assert (tmp_path / "run").exists() == started
    count, seconds = re.search(r"batch of (\d+) x ([\d.]+) s", refused.stderr).groups()
    assert 7 < int(count) * float(seconds) < 12.5
    advice = re.search(r"data.batch_duration=\d+", refused.stderr)[0]
    assert train(SMALL, "trainer.max_steps=12", advice).returncode == 0


def test_one_utterance_that_does_not_fit(train, monkeypatch):
    monkeypatch.setenv("ROOM", "1")
    assert_refused(train(SMALL, "data.batch_duration=auto"), "lower data.max_duration")


def test_auto_finds_a_size_and_keeps_it_while_it_fits(train, large, monkeypatch, tmp_path):
    sizes = []
    for steps, room in enumerate((40, 400, 20), start=2):
        monkeypatch.setenv("ROOM", str(room))
        length = f"trainer.max_steps={steps}"
        result = train(PLAIN, SMALL, large, "data.batch_duration=auto", length)
        assert result.returncode == 0, result.stderr
        sizes.append(saved_state(tmp_path / "run")["data"]["batch_limits"][0])
    assert 28 <= sizes[0] == sizes[1] <= 40
    assert 12 <= sizes[2] <= 20


@pytest.mark.slow
def test_ranks_agree_on_the_size_that_fits_them_all(train_arguments, large, tmp_path):
    arguments = train_arguments(SMALL, large, "data.batch_duration=auto", "trainer.devices=2")
    result = run_process(*arguments, ROOM="40")
    assert result.returncode == 0, result.stderr
    assert 12 <= saved_state(tmp_path / "run")["data"]["batch_limits"][0] <= 20


def test_the_probe_skips_no_block():
    model = micro_model("model.encoder.layers=2", "model.encoder.stochastic_depth=0.999")
    calls = []
    model.encoder.blocks[1].register_forward_hook(lambda *_: calls.append(1))
    with at_its_costliest(model):
        model(made_up(Shape(2, 1.0, 1), model.sample_rate).audio)
    assert calls
