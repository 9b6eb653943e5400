import json
import shutil

import pytest
import torch

from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import write_model_file
from asrkit.training.finetune import interpolation
from tests.helpers import assert_refused, snapshot
from tests.processes import Launched

SHORT = "trainer.max_steps=1", "trainer.limit_val_batches=1"


@pytest.fixture
def overshooting(arguments, test_data, tmp_path):
    """A digits model that says only blank, and one step on its biases that goes twice too far."""
    bundle = load_bundle(test_data / "nemo/conformer_ctc.nemo")
    bundle.model.ctc.output.bias.data[-1] += 40
    write_model_file(bundle, mute := tmp_path / "mute-ctc.safetensors")
    digits = test_data / "digits/dev"
    keys = f"data.val=[{digits},{shutil.copytree(digits, tmp_path / 'again')}]", *SHORT
    keys += "finetune.freeze=[encoder,ctc.output.weight]", "optim.lr=40", "optim.weight_decay=0"
    keys += "data.batch_duration=30", "schedule=noam", "schedule.warmup=1"
    return arguments(*keys, model=mute, data=digits)


def tried(run):
    return json.loads((run / "interpolations.json").read_text())


def assert_mean(bundle, first, second, weight):
    one, other = (load_bundle(path).model.state_dict() for path in (first, second))
    for name, tensor in bundle.model.state_dict().items():
        torch.testing.assert_close(tensor, (1 - weight) * one[name] + weight * other[name])


def test_an_interpolation_wins_once_and_holds_its_place(cli, overshooting, tmp_path):
    run, result = tmp_path / "run", cli(*overshooting)
    assert "Step 1 at weight 0.25, again: ctc WER" in result.stderr, result.stderr
    assert [entry["weight"] for entry in tried(run)] == [0.75, 0.5, 0.25]
    winner = min(tried(run), key=lambda entry: entry["wer"]["ctc"])
    weight, best = winner["weight"], load_bundle(run)
    said = f"Best at step 1, interpolated at weight {weight} (ctc WER {winner['wer']['ctc']:.2%})"
    assert said in result.stderr
    assert (best.step, best.interpolation) == (1, weight)
    assert_mean(best, overshooting[1], run / "last.safetensors", weight)
    assert [path.name for path in (run / "top").iterdir()] == ["step-0000001.safetensors"]

    models = {path: content for path, content in snapshot(run).items() if "safet" in path.name}
    again = cli(*overshooting).stderr
    assert (said in again, "Interpolating" in again) == (True, False)
    assert models.items() <= snapshot(run).items()

    longer = cli(*overshooting, "trainer.max_steps=2", "finetune.interpolate=[]").stderr
    assert said in longer
    assert load_bundle(run).interpolation == weight
    cli(*overshooting, "trainer.max_steps=2", "finetune.interpolate=[0.1]")
    assert [(entry["step"], entry["weight"]) for entry in tried(run)[3:]] == [(2, 0.1)]


@pytest.mark.slow
def test_ranks_interpolate_together(overshooting, tmp_path):
    command = [*overshooting, "finetune.interpolate=[0.5]", "trainer.precision=bf16-mixed"]
    with Launched(command, tmp_path / "output", 2) as job:
        assert job.codes() == [0, 0], job.output
    assert load_bundle(tmp_path / "run").interpolation == 0.5


@pytest.mark.parametrize("key", ["seed=0", "finetune.lora_rank=2"])
def test_what_is_scored_is_the_mean_of_the_start_and_the_end(
    finetune, monkeypatch, new_letter, tmp_path, key
):
    validate = interpolation.validate

    def note_and_validate(bundle, *others):
        write_model_file(bundle, tmp_path / f"{bundle.interpolation}.safetensors")
        return validate(bundle, *others)

    monkeypatch.setattr(interpolation, "validate", note_and_validate)
    finetune(
        key, *new_letter, *SHORT, "optim.lr=0.05", "ema.decay=0.5", "finetune.interpolate=[0.2,0.7]"
    )
    finetune(key, *new_letter, *SHORT, "trainer.max_steps=0", f"run_dir={tmp_path / 'start'}")
    ends = tmp_path / "start/last.safetensors", tmp_path / "run/last.safetensors"
    for weight in (0.2, 0.7):
        assert_mean(load_bundle(tmp_path / f"{weight}.safetensors"), *ends, weight)


@pytest.mark.parametrize("key", ["vocabulary=replace", "finetune.reset=[ctc]"])
def test_a_start_that_was_not_trained_is_skipped_with_the_reason(cli, arguments, tmp_path, key):
    result = cli(*arguments(key, *SHORT, "finetune.interpolate=[0.5]"))
    [warning] = [line for line in result.stderr.splitlines() if "No interpolation" in line]
    assert (result.returncode, key.partition("=")[0] in warning) == (0, True)
    assert not (tmp_path / "run/interpolations.json").exists()


def test_a_run_ends_well_after_its_model_is_gone(cli, arguments, pretrained, tmp_path):
    model = tmp_path / "model.safetensors"
    shutil.copy(pretrained, model)
    assert "Interpolating" not in cli(*arguments(*SHORT, model=model)).stderr  # one set
    model.unlink()
    result = cli(*arguments(*SHORT, "finetune.interpolate=[0.5]", model=model))
    assert (result.returncode, "No such file" in result.stderr) == (0, True)
    assert_refused(cli(*arguments("finetune.interpolate=[1.5]")), "above 0 and below 1")
