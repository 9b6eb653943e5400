import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import asrkit
from asrkit.checkpoint.build import build_model
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import ModelBundle, write_model_file
from asrkit.checkpoint.vocabulary import spelling
from asrkit.inference.options import Decoding
from asrkit.text.extension import extend
from asrkit.text.sentencepiece import SentencePieceTokenizer
from tests.checkpoint.transformers_files import write_parakeet
from tests.helpers import (
    MICRO,
    MICRO_TRANSDUCER,
    assert_refused,
    metrics,
    model_config,
    read_rows,
    saved_state,
    write_rows,
)
from tests.processes import Launched


def changed(before, after):
    """By tensor, how far it has moved."""
    old, new = load_bundle(before).model.state_dict(), after.model.state_dict()
    return {name: (new[name] - x).abs().max() for name, x in old.items() if not x.equal(new[name])}


def with_texts(speech, path, rewrite):
    return write_rows(path, [row | {"text": rewrite(row["text"])} for row in read_rows(speech)])


def test_the_pretrained_model_competes_and_a_worse_run_says_so(cli, arguments, test_data, tmp_path):
    nemo, digits = test_data / "nemo/fastconformer_hybrid.nemo", test_data / "digits/dev"
    result = cli(
        *arguments(f"data.val={digits}", "optim.lr=0.05", "vocabulary=replace", model=nemo)
    )
    assert "Pretrained, dev: transducer WER 1.67%" in result.stderr
    assert "ended worse than it began: the WER went from 1.67% to" in result.stderr
    assert metrics(tmp_path / "run")[0]["step"] == "0"
    assert not changed(nemo, load_bundle(tmp_path / "run"))
    assert json.loads(cli("evaluate", tmp_path / "run", digits, "--json").stdout)["wer"] < 0.02


def test_a_finished_run_keeps_a_previous_checkpoint_only_if_that_has_trained(finetune, tmp_path):
    previous = tmp_path / "run/previous.ckpt"
    finetune("trainer.max_steps=1")
    assert not previous.exists()
    first = (tmp_path / "run/last.ckpt").read_bytes()
    finetune("trainer.max_steps=2")
    assert previous.read_bytes() == first


@pytest.mark.parametrize("name", ["fastconformer_hybrid", "conformer_ctc", "parakeet_tdt_ctc"])
def test_extending_changes_no_old_transcript(finetune, speech, test_data, tmp_path, name):
    nemo = test_data / f"nemo/{name}.nemo"
    data = with_texts(speech, tmp_path / "m.jsonl", lambda text: f"Привет {text} 你好 мир")
    extended = finetune("vocabulary=extend", "trainer.max_steps=0", model=nemo, data=data)
    old, new = load_bundle(nemo).tokenizer, extended.tokenizer
    assert new.pieces[: len(old)] == old.pieces
    assert new.decode(new.encode("Привет 你好")) == "Привет 你好"
    assert len(new.encode("мир")) == 1
    for head in extended.model.heads:
        before, after = (
            [t.text for t in asrkit.load(model, head=head).transcribe(test_data / "digits/dev")]
            for model in (nemo, tmp_path / "run/last.safetensors")
        )
        assert before == after


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
@given(st.lists(st.text("abcdéЖ你 '.", min_size=1), min_size=1))
def test_an_extended_tokenizer_writes_all_of_its_text(kind, texts):
    old = SentencePieceTokenizer.train(["abba cab", "a bad cab"], kind=kind, size=9)
    texts = [" ".join(text.split()) for text in texts] * 10
    new = extend(old, texts, 5)
    assert new.pieces[: len(old)] == old.pieces
    assert sum(len(piece) > 1 for piece in new.pieces[len(old) :]) <= 5
    assert [new.decode(new.encode(text)) for text in texts] == texts


def test_replacing_copies_rows_by_piece(finetune, pretrained):
    old = load_bundle(pretrained)
    new = finetune("vocabulary=replace", "tokenizer.size=200", "trainer.max_steps=0")
    ids = {piece: number for number, piece in enumerate(old.tokenizer.pieces)}
    for name in ("ctc.output", "transducer.joint.output", "transducer.predictor.embedding"):
        before, after = (bundle.model.get_parameter(f"{name}.weight") for bundle in (old, new))
        rows = dict(zip(new.tokenizer.pieces, after, strict=False))
        assert all(rows[piece].equal(before[ids[piece]]) for piece in rows.keys() & ids)
        assert after[-1].equal(before[-1])
        parts = spelling("▁kitchen", ids)
        assert len(parts) > 1
        assert old.tokenizer.decode(parts) == "kitchen"
        torch.testing.assert_close(rows["▁kitchen"], before[parts].mean(0))


@pytest.mark.parametrize(
    ("rewrite", "phrases"),
    [
        (str.title, ["'T' (", "Lower-casing the transcripts would fix it"]),
        (
            lambda text: f"{text} ж",
            ["'ж' (30)", "Lower-casing would not", "vocabulary=extend would"],
        ),
    ],
)
def test_keep_refuses_text_that_it_cannot_write(
    cli, arguments, speech, test_data, tmp_path, rewrite, phrases
):
    nemo = test_data / "nemo/fastconformer_hybrid.nemo"  # whose tokenizer reads T as t
    data = with_texts(speech, tmp_path / "m.jsonl", rewrite)
    assert_refused(cli(*arguments(model=nemo, data=data)), *phrases)
    assert not (tmp_path / "run").exists()
    result = cli(*arguments("finetune.max_unknown_share=0.5", model=nemo, data=data))
    assert (result.returncode, "cannot write these characters" in result.stderr) == (0, True)


def test_a_frozen_encoder_keeps_its_weights_and_statistics(finetune, pretrained):
    keys = "finetune.freeze=[encoder]", "trainer.val_check_interval=1", "optim=novograd"
    moved = changed(pretrained, finetune(*keys, "monitor.train_wer_every_n_steps=1"))
    assert {name.split(".")[0] for name in moved} == {"transducer", "ctc"}


def test_the_encoder_can_have_a_lower_rate(finetune, pretrained):
    moved = changed(pretrained, finetune("finetune.encoder_lr_factor=0.01", "trainer.max_steps=1"))
    ratio = moved["encoder.subsample.project.weight"] / moved["ctc.output.weight"]
    assert ratio == pytest.approx(0.01, rel=0.1)


def note_weights():
    """Each rank writes what it holds at the end."""
    from asrkit.training import run

    fit = run.Run.fit

    def fit_and_note(self, stack):
        fit(self, stack)
        weights = dict(self.module.model.named_parameters())
        torch.save(weights, self.folder.path / f"rank-{self.ranks.world.rank}")

    run.Run.fit = fit_and_note


def test_ranks_stay_equal_after_unfreezing_and_a_resume_across_it(arguments, pretrained, tmp_path):
    own = ["finetune.freeze_batch_norm=false"]

    def run(folder, steps):
        keys = "finetune.freeze=[encoder]", "finetune.unfreeze_at_step=4", "schedule=noam"
        keys += "schedule.warmup=2", f"run_dir={tmp_path / folder}", f"trainer.max_steps={steps}"
        with Launched(
            arguments(*keys, "optim=muon", *own), tmp_path / "output", 2, note_weights
        ) as job:
            assert job.codes() == [0, 0], job.output
        first, second = (torch.load(tmp_path / folder / f"rank-{rank}") for rank in (0, 1))
        assert all(first[name].equal(second[name]) for name in first)
        return load_bundle(tmp_path / folder / "last.safetensors")

    assert not any("encoder.blocks" in name for name in changed(pretrained, run("a", 3)))
    moved = changed(pretrained, run("a", 6))
    assert {
        "encoder.subsample.project.weight",
        "encoder.blocks.0.convolution.inner_norm.running_var",
    } < set(moved)
    assert not changed(tmp_path / "a/last.safetensors", run("b", 6))


@pytest.mark.parametrize(
    ("keys", "count"),
    [([], 0), (["finetune.freeze_batch_norm=false"], 4), (["finetune.reset=[encoder.blocks]"], 4)],
)
def test_batch_norms_are_frozen_unless_they_start_anew(finetune, pretrained, keys, count):
    moved = changed(pretrained, finetune(*keys))
    assert "encoder.blocks.0.convolution.output.weight" in moved
    assert sum("inner_norm" in name for name in moved) == count


def test_a_stored_run_that_trains_its_batch_norms_goes_on_so(finetune, tmp_path):
    keys = "schedule=noam", "schedule.warmup=2"
    finetune(*keys, "finetune.freeze_batch_norm=false", "trainer.max_steps=2")
    finetune(*keys, "finetune.freeze_batch_norm=false", f"run_dir={tmp_path / 'unbroken'}")
    content = torch.load(tmp_path / "run/last.ckpt", weights_only=True)
    for key in ("freeze_batch_norm", "token_lr"):
        del content["training"]["config"]["finetune"][key]
    torch.save(content, tmp_path / "run/last.ckpt")
    for name in ("config.yaml", "given.json"):
        (tmp_path / "run" / name).unlink()
    assert not changed(tmp_path / "unbroken/last.safetensors", finetune(*keys))


def test_lora_saves_a_plain_model_and_resumes_exactly(finetune, cli, pretrained, speech, tmp_path):
    keys = "finetune.lora_rank=2", "finetune.lora_layers=[*.attention]", "schedule=noam"
    keys += "schedule.warmup=2", "loss.fastemit=20", "optim.lr=0.05"
    finetune(*keys, "trainer.max_steps=8")
    tuned = finetune(*keys, "trainer.max_steps=20")
    layers = ("query_key_value", "position", "output")
    in_encoder = {name for name in changed(pretrained, tuned) if name.startswith("encoder")}
    assert in_encoder == {f"encoder.blocks.0.attention.{layer}.weight" for layer in layers}
    name = "encoder.blocks.0.attention.output.weight"
    change = tuned.model.get_parameter(name) - load_bundle(pretrained).model.get_parameter(name)
    assert torch.linalg.matrix_rank(change, atol=1e-4) == 2
    scored = json.loads(cli("evaluate", tmp_path / "run/last.safetensors", speech, "--json").stdout)
    assert scored["cer"] == pytest.approx(
        float(metrics(tmp_path / "run")[-1]["val/dev/transducer_cer"])
    )
    finetune(*keys, "trainer.max_steps=20", f"run_dir={tmp_path / 'unbroken'}")
    assert not changed(tmp_path / "unbroken/last.safetensors", tuned)


@pytest.mark.parametrize(
    ("name", "head"), [("conformer_ctc", "transducer"), ("conformer_transducer", "ctc")]
)
def test_a_missing_head_is_added(finetune, test_data, name, head):
    nemo = test_data / f"nemo/{name}.nemo"
    tuned = finetune(f"finetune.add_head={head}", "finetune.freeze=[encoder]", model=nemo)
    assert tuned.model.heads == ["transducer", "ctc"]
    assert not any(name.startswith("encoder") for name in changed(nemo, tuned))


def test_a_streaming_model_trains_and_is_saved_as_it_is(finetune, test_data):
    encoder = finetune(model=test_data / "nemo/fastconformer_streaming.nemo").model.encoder
    assert (encoder.contexts[1], encoder.chunked, encoder.subsample.causal) == ([70, 6], True, True)


def test_regularisers_can_be_set_and_parts_reset(finetune, pretrained):
    keys = "model.encoder.dropout=0.3", "model.augment.time_masks=1", "finetune.reset=[ctc]"
    tuned = finetune(*keys, "trainer.max_steps=0", "seed=1")
    assert (tuned.model.encoder.dropout.p, tuned.model.augment.time_masks) == (0.3, 1)
    assert tuned.model.augment.frequency_width == 3  # the model's own
    assert set(changed(pretrained, tuned)) == {"ctc.output.weight", "ctc.output.bias"}


@pytest.mark.parametrize(
    ("key", "phrase"),
    [
        ("model.encoder.dim=32", "architecture comes from MODEL"),
        ("+model.encoder.dim=32", "architecture comes from MODEL"),
        ("size=large", "architecture comes from MODEL"),
        ("heads=ctc", "finetune.add_head"),
        ("freeze=[encoder]", "Did you mean finetune.freeze?"),
        ("finetune.freeze=[encodr]", "Did you mean encoder?"),
        ("finetune.freeze=[*]", "nothing to train"),
        ("finetune.unfreeze_at_step=3", "no effect"),
        ("finetune.add_head=ctc", "already"),
        ("tokenizer.size=30", "vocabulary=replace"),
        ("vocabulary=grow", "keep, extend, replace"),
        ("second.nemo", "one MODEL"),
    ],
)
def test_what_cannot_take_effect_is_refused(cli, arguments, tmp_path, key, phrase):
    assert_refused(cli(*arguments(key)), phrase)
    assert not (tmp_path / "run").exists()


def test_averaging(cli, finetune, pretrained, train, tmp_path):
    finetune("trainer.val_check_interval=1")
    run, output = tmp_path / "run", tmp_path / "mean.safetensors"
    steps = [entry["step"] for entry in saved_state(run)["validations"]["ranking"]]
    best = [run / f"top/step-{step:07d}.safetensors" for step in steps]
    for given_models, files in (
        ([run], best),
        ([run, "--best", 2], best[:2]),
        ([pretrained, best[0]],) * 2,
    ):
        assert cli("average", *given_models, "-o", output).returncode == 0
        parts = [load_bundle(file).model.state_dict() for file in files]
        for name, mean in load_bundle(output).model.state_dict().items():
            torch.testing.assert_close(mean, sum(part[name] for part in parts) / len(parts))
    assert_refused(cli("average", run, "--best", 9, "-o", output), "has 3")
    assert_refused(cli("average", run, "-o", run / "best.safetensors"), "another name")
    train("model.encoder.layers=2", f"run_dir={tmp_path / 'other'}")
    assert_refused(cli("average", run, tmp_path / "other", "-o", output), "model.encoder.layers")


def test_an_added_head_is_in_the_best_model_of_a_tie(finetune, test_data, tmp_path):
    keys = "finetune.add_head=ctc", "finetune.freeze=[encoder,transducer]"
    finetune(*keys, model=test_data / "nemo/conformer_transducer.nemo")
    assert load_bundle(tmp_path / "run").model.heads == ["transducer", "ctc"]


def test_freezing_holds_under_lora(finetune, pretrained):
    moved = changed(pretrained, finetune("finetune.lora_rank=2", "finetune.freeze=[*.attention]"))
    assert any("feed_forward" in name for name in moved)
    assert not any("attention" in name for name in moved)


def test_averaging_with_weights_and_an_extended_vocabulary(
    cli, finetune, pretrained, new_letter, tmp_path
):
    tuned = finetune(*new_letter, "optim.lr=0.05", "trainer.max_steps=1")
    finetune(*new_letter, "trainer.max_steps=0", f"run_dir={tmp_path / 'start'}")
    start = load_bundle(tmp_path / "start/last.safetensors").model.state_dict()
    assert len(tuned.tokenizer) > len(load_bundle(pretrained).tokenizer)
    output = tmp_path / "mean.safetensors"
    for *models, weights in ([pretrained, tuned.path, "0.3,0.7"], [tuned.path, pretrained, "7,3"]):
        result = cli("average", *models, "--weights", weights, "-o", output)
        assert f"{pretrained} (0.3)" in result.stderr
        mean = load_bundle(output)
        assert (mean.step, mean.base.name) == (None, "someone/micro")
        for name, tensor in tuned.model.state_dict().items():
            expected = 0.3 * start[name] + 0.7 * tensor
            torch.testing.assert_close(mean.model.state_dict()[name], expected)
    for weights in ("1", "1,2,3"):
        assert_refused(cli("average", *models, "--weights", weights, "-o", output), "one for each")
    for weights in ("1,0", "1,nan", "inf,1", "a,b", ""):
        assert_refused(cli("average", *models, "--weights", weights, "-o", output), "above 0")


def test_a_transformers_folder_is_tuned_and_averaged_as_a_model(cli, finetune, tmp_path):
    write_parakeet(folder := tmp_path / "parakeet-ctc", "CTC")
    tuned = finetune("finetune.max_unknown_share=1", "trainer.max_steps=1", model=folder)
    assert (tuned.model.augment.frequency_masks, tuned.model.augment.time_masks) == (2, 10)
    output = tmp_path / "mean.safetensors"
    assert cli("average", folder, "-o", output).returncode == 0
    assert not changed(folder, load_bundle(output))
    assert cli("average", folder, tuned.path, "--weights", "3,1", "-o", output).returncode == 0
    name = "ctc.output.weight"
    moved = changed(folder, load_bundle(output))[name] / changed(folder, tuned)[name]
    assert moved == pytest.approx(0.25, rel=0.01)
    for model in tuned, load_bundle(output):  # short clips must not shorten the decoding window
        assert Decoding().limits(model) == Decoding().limits(load_bundle(folder))
    assert_refused(cli("average", folder, "--best", 1, "-o", output), "one run folder")
    assert_refused(cli("average", folder, "-o", folder / "model.safetensors"), "another name")


@pytest.fixture
def wide(pretrained, tmp_path):
    """Of width 512, and with no word on masking."""
    keys = *MICRO, *MICRO_TRANSDUCER, "model.encoder.dim=512", "model.encoder.feed_forward_factor=1"
    config = {name: part for name, part in model_config(*keys).items() if name != "augment"}
    model = build_model(config, 40, trust_code=False)
    path = tmp_path / "wide.safetensors"
    write_model_file(ModelBundle(model, load_bundle(pretrained).tokenizer, config), path)
    return path


@pytest.mark.parametrize(
    ("key", "rate"),
    [("seed=0", 1.2e-4), ("finetune.lora_rank=2", 2.3e-4), ("vocabulary=extend", 2.3e-4)],
)
def test_a_wide_model_gets_a_gentle_rate_if_all_of_it_is_trained(
    finetune, wide, tmp_path, key, rate
):
    finetune(key, "trainer.max_steps=0", "trainer.limit_val_batches=0", model=wide)
    assert saved_state(tmp_path / "run")["peak_lr"] == rate


def test_a_run_that_recorded_no_rate_keeps_the_released_one(cli, arguments, wide, tmp_path):
    command = arguments("trainer.max_steps=0", "trainer.limit_val_batches=0", model=wide)
    for _ in range(2):
        assert "peak lr 0.00012" in cli(*command).stderr
    content = torch.load(tmp_path / "run/last.ckpt", weights_only=True)
    del content["training"]["peak_lr"]
    torch.save(content, tmp_path / "run/last.ckpt")
    for steps in (1, 2):
        assert "peak lr 0.00023" in cli(*command, f"trainer.max_steps={steps}").stderr


@pytest.mark.parametrize(
    ("key", "masks"),
    [("seed=0", None), ("model.augment.time_masks=3", (0, 3))],
)
def test_a_model_that_stores_no_masking_gets_only_what_is_asked(finetune, wide, key, masks):
    keys = "trainer.max_steps=0", "trainer.limit_val_batches=0"
    augment = finetune(key, *keys, model=wide).model.augment
    assert (augment and (augment.frequency_masks, augment.time_masks)) == masks


def test_a_reset_block_and_head_start_as_new_ones_do(train, finetune, tmp_path):
    train("model.encoder.layers=2", f"run_dir={tmp_path / 'deep'}", "trainer.max_steps=0")
    deep = tmp_path / "deep/last.safetensors"
    keys = "finetune.reset=[encoder.blocks.1.attention.output,ctc]", "trainer.max_steps=0", "seed=1"
    tuned = finetune(*keys, model=deep)
    parts = {name.rpartition(".")[0] for name in changed(deep, tuned)}
    assert parts == {"encoder.blocks.1.attention.output", "ctc.output"}
    assert tuned.model.ctc.output.bias.argmax() == len(tuned.tokenizer)  # blank
