"""A run folder that is damaged, edited, moved, unfinished or without its best model."""

import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.run_checkpoint import (
    DamagedCheckpoint,
    RunCheckpoint,
    read_content,
    write_run_checkpoint,
)
from asrkit.checkpoint.run_models import top_file
from asrkit.training.loggers.files import RunFolderLogger
from asrkit.training.run_folder import RunFolder
from tests.helpers import assert_refused, metrics, read_rows, saved_state, snapshot, write_rows

QUICK = "trainer.val_check_interval=2", "trainer.log_every_n_steps=1", "trainer.limit_val_batches=1"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(read_content(path)["tensors"]["tokenizer"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


def models(run):
    return {path.relative_to(run): path.read_bytes() for path in run.rglob("*.safetensors")}


def losses(run):
    return [(row["step"], row["train/loss"], row["val/loss"]) for row in metrics(run)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    on_ranks, train_arguments, tmp_path, ranks
):
    run, arguments = tmp_path / "run", train_arguments(*QUICK, "checkpoint.keep_best=1")
    on_ranks(ranks, *arguments)
    unbroken, previous = (models(run), losses(run)), (run / "previous.ckpt").read_bytes()
    flip_a_bit(run / "last.ckpt")
    result = on_ranks(ranks, *arguments)
    assert result.stderr.count("fails its checksum). The run goes back to previous.ckpt") == 1
    assert "Resuming from step 2." in result.stderr
    for name in ("best", "last"):  # those of the lost steps are kept, in case the run stops sooner
        if (kept := run / f"{name}.1.safetensors").exists() or name == "last":
            assert kept.read_bytes() == unbroken[0][Path(f"{name}.safetensors")]
            kept.unlink()
    assert (models(run), losses(run)) == unbroken
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [1, 2, 3, 4]
    assert read_content(run / "previous.ckpt")["training"]["step"] == 2
    (run / "last.ckpt").write_bytes(previous[:-9])
    (run / "previous.ckpt").write_bytes(b"")
    before = snapshot(run)
    assert_refused(on_ranks(1, *arguments), "last.ckpt is truncated", "previous.ckpt is truncated")
    assert snapshot(run) == before


def test_a_damaged_checkpoint_never_replaces_a_whole_one(pretrained, tmp_path):
    last, previous, bundle = tmp_path / "last", tmp_path / "previous", load_bundle(pretrained)
    for step in range(3):
        if step == 2:
            flip_a_bit(last)
            with pytest.raises(asrkit.UserError, match="fails its checksum"):
                load_bundle(last)
        write_run_checkpoint(RunCheckpoint(bundle, {"step": step}), last, previous)
    assert (load_bundle(previous).step, load_bundle(last).step) == (0, 2)


def test_a_flipped_bit_is_noticed_or_changes_nothing(tmp_path):
    path, weights = tmp_path / "a.ckpt", torch.arange(50.0)
    torch.save({"asrkit_checkpoint_version": 2, "weights": weights}, path)
    whole, chance = path.read_bytes(), random.Random(0)
    folder_flag = whole.rindex(b"a/data/0") - 8, 4
    flips = [(chance.randrange(len(whole)), chance.randrange(8)) for _ in range(300)]
    for place, bit in [folder_flag, *flips]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        with suppress(DamagedCheckpoint):
            assert torch.equal(read_content(path)["weights"], weights), (place, bit)


SAVED_AS = {
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").rstrip().encode("utf-8-sig"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode("cp1252"),
    "UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "rounded": lambda text: text.replace("0.1234567", "1.23E-01").encode(),
    "steps as decimals": lambda text: text.replace("\n1,", "\n1.00,").encode(),
    "sorted": lambda text: "\n".join(sorted(text.split(), reverse=True)).encode(),
    "notes": lambda text: f"{text}mean,good\n".encode(),
    "emptied": lambda _: b"",
}


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_metrics_outlive_a_spreadsheet(tmp_path, save, is_running):
    folder, name = RunFolder(tmp_path), "val/dév/ctc_wer"
    logger = RunFolderLogger(folder, [name], 0)
    for step in (1, 2):
        logger.log_metrics({name: 0.1234567 * step}, step)
    folder.metrics.write_bytes(saved := save(folder.metrics.read_text()))
    logger = logger if is_running else RunFolderLogger(folder, [name], 2)
    logger.log_metrics({name: 0.5}, 3)
    assert logger.history() == [(1, {name: 0.1234567}), (2, {name: 0.2469134}), (3, {name: 0.5})]
    assert (tmp_path / "metrics.1.csv").read_bytes() == saved


def test_a_moved_project_resumes_with_its_own_values_and_damaged_small_files(
    train, speech, tmp_path, monkeypatch
):
    project = shutil.copytree(speech.with_name("copy"), tmp_path / "project")
    keys = *QUICK, "data.train=dev.jsonl", "data.val=dev.jsonl", "run_dir=runs/a"
    monkeypatch.chdir(project)
    train(*keys, "trainer.max_steps=1", "optim.weight_decay=0.5")
    monkeypatch.chdir(moved := project.rename(tmp_path / "moved"))
    config = moved / "runs/a/config.yaml"
    config.write_text(cut := config.read_text().rpartition("  warmup:")[0])
    for name in ("loggers.json", "interpolations.json", "given.json"):
        config.with_name(name).write_text("{")
    result = train(*keys, "trainer.max_steps=2")
    assert result.returncode == 0, result.stderr
    assert "optim.weight_decay=0.5 (default: 0.1)" in result.stderr
    stored = saved_state(config.parent)["config"]
    assert stored["optim"]["weight_decay"] == 0.5
    assert stored["data"]["val"] == str(moved / "dev.jsonl")
    assert config.with_name("config.1.yaml").read_text() == cut


def test_a_folder_without_its_best_model(train, cli, speech, tmp_path):
    run, audio = tmp_path / "run", read_rows(speech)[0]["audio_filepath"]
    train(*QUICK)
    content = torch.load(run / "last.ckpt")
    content["training"]["validations"]["ranking"].sort(key=lambda entry: entry["step"])
    torch.save(content, run / "last.ckpt")
    (run / "best.safetensors").unlink()
    assert load_bundle(run).step == 2
    assert "step-0000002.safetensors is used" in cli("transcribe", run, audio).stderr
    assert "is gone, so the best model is step 2" in train(*QUICK).stderr
    assert (run / "best.safetensors").samefile(top_file(run, 2))
    for name in ("best.safetensors", "last.ckpt", "previous.ckpt"):
        (run / name).unlink()
    assert_refused(cli("transcribe", run, audio), "Give one as MODEL")
    shutil.rmtree(run / "top")
    assert "its last model is used" in cli("transcribe", run, audio).stderr


def test_untrained_weights_do_not_pass_for_a_runs_model(train, cli, speech, tmp_path):
    run, audio = tmp_path / "run", read_rows(speech)[0]["audio_filepath"]
    train("trainer.max_steps=0", "trainer.limit_val_batches=0")
    result = cli("transcribe", run, audio)
    assert (result.returncode, "before the run had trained" in result.stderr) == (0, True)
    (run / "last.safetensors").unlink()
    assert_refused(cli("transcribe", run, audio), "no trained model yet")


def test_lost_utterances_count_as_wrong(demo, arguments, tmp_path):
    data = shutil.copytree(demo[0] / "demo-data", tmp_path / "data")
    rows = read_rows(data / "dev.jsonl")[:6]
    val = write_rows(data / "six.jsonl", rows)

    def lose(trainer, *_):
        for row in rows[: 1 if trainer.global_step != 2 else 4]:
            if not (audio := data / row["audio_filepath"]).with_suffix(".kept").exists():
                shutil.copy(audio, audio.with_suffix(".kept"))
            audio.write_bytes(b"not audio")

    def restore(*_):
        for row in rows[1:]:
            if (kept := (data / row["audio_filepath"]).with_suffix(".kept")).exists():
                shutil.copy(kept, data / row["audio_filepath"])

    keys = f"data.val={val}", "trainer.max_steps=2", "trainer.val_check_interval=1", "optim.lr=1e-9"
    loser = LambdaCallback(on_validation_start=lose, on_validation_end=restore)
    model = demo[0] / "run"
    result = asrkit.finetune(
        model, arguments(*keys, data=data / "train.jsonl")[2:], callbacks=[loser]
    )
    ranking = saved_state(result.run_dir)["validations"]["ranking"]
    assert [(x["step"], x.get("unreadable")) for x in ranking] == [(0, None), (1, 1), (2, 4)]
    words = [len(row["text"].split()) for row in rows]
    expected = (sum(words[:4]) + result.metrics["val/wer"] * sum(words[4:])) / sum(words)
    assert ranking[2]["wer"]["transducer"] == pytest.approx(expected)


def test_a_run_that_ran_out_of_time_says_so_until_it_is_finished(keys, tmp_path):
    result = asrkit.train(keys(*QUICK, "trainer.max_time=00:00:00:00"))
    marker = result.run_dir / "unfinished.txt"
    assert (result.finished, result.step) == (False, 0)
    for file in (marker, result.run_dir / "train.log"):
        assert "not finished: trainer.max_time stopped it at step 0 of 4. Run" in file.read_text()
    result = asrkit.train(keys(*QUICK))
    assert (result.finished, result.step, marker.exists()) == (True, 4, False)


def test_a_script_without_spaces_is_ranked_by_cer_unless_its_run_began_by_wer(
    train, speech, tmp_path
):
    rows = [
        row | {"text": "".join(chr(0x4E00 + ord(x)) for x in row["text"][:9]) + "\x1b[2J"}
        for row in read_rows(speech)
    ]
    data, run = write_rows(tmp_path / "han.jsonl", rows), tmp_path / "run"
    keys = *QUICK, f"data.train={data}", f"data.val={data}", "tokenizer.kind=char"
    assert "picked by CER" in train(*keys, "trainer.max_steps=1").stderr
    assert "(transducer CER" in train(*keys, "trainer.max_steps=2").stderr
    rates = {int(row["step"]): float(row["val/han/ctc_cer"]) for row in metrics(run)}
    content = torch.load(run / "last.ckpt")
    ranking = content["training"]["validations"]["ranking"]
    assert {x["step"]: x["cer"]["ctc"] for x in ranking} == pytest.approx(rates)
    log = (run / "train.log").read_text()
    assert ("\x1b" in log, "\\x1b[2J" in log) == (False, True)

    del content["training"]["data"]["ranks_by"]
    for entry in ranking:
        entry["wer"] = entry.pop("cer")
    torch.save(content, run / "last.ckpt")
    assert "(transducer WER" in train(*keys, "trainer.max_steps=3").stderr
    assert all("wer" in entry for entry in saved_state(run)["validations"]["ranking"])


def test_an_own_config_gives_its_keys_even_at_their_defaults_and_is_never_lost(train, tmp_path):
    (run := tmp_path / "run").mkdir()
    own, flags = tmp_path / "own.yml", ("--config-dir", str(tmp_path), "--config-name", "own")
    start = "defaults: [train, {override schedule: %s}, _self_]\ndata: {max_duration: %d}"
    own.write_text(start % ("wsd", 20))
    (run / "config.yaml").write_text(
        mine := train(*flags, "--cfg", "job", "--resolve").stdout + "# mine\n"
    )
    assert train(*flags).returncode == 0
    assert (run / "config.1.yaml").read_text() == mine
    for edit, key in [(("wsd", 30), "data.max_duration was 20"), (("cosine", 20), "schedule.name")]:
        own.write_text(start % edit)
        assert_refused(train(*flags), key)
