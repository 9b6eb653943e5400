"""`scoring.*` and `data.normalize` in training."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import write_model_file
from asrkit.text.sentencepiece import SentencePieceTokenizer
from tests.helpers import assert_refused, metrics, read_rows, saved_state, write_rows

SWITCH = "So validation ignores case and punctuation"


def rewritten(speech, path, rewrite, rows=8):
    texts = [row | {"text": rewrite(row["text"])} for row in read_rows(speech)[:rows]]
    return write_rows(path, texts)


def prose(text):
    return f"{text.capitalize()}."


def best_wer(run):
    return saved_state(run)["validations"]["ranking"][0]["wer"]["transducer"]


@pytest.fixture
def finetune(cli, speech, tmp_path):
    def run(model, *keys):
        small = "data.batch_duration=12", "data.num_workers=0", "trainer.accelerator=cpu"
        places = f"data.train={speech}", f"run_dir={tmp_path / 'run'}"
        return cli("finetune", model, *places, *small, "loss.backend=torch", *keys)

    return run


@pytest.fixture
def digits_model(test_data):
    return test_data / "nemo/fastconformer_hybrid.nemo"


@pytest.fixture
def shouted_digits(test_data, tmp_path):
    """Utterances that `digits_model` knows, with references in upper case."""
    folder = shutil.copytree(
        test_data / "digits/dev", tmp_path / "dev", copy_function=shutil.copyfile
    )
    rows = [line.partition(" ") for line in (folder / "text").read_text().splitlines()]
    (folder / "text").write_text("".join(f"{key} {text.upper()}\n" for key, _, text in rows))
    return folder


def test_a_finetune_picks_by_the_normalised_wer_also_after_a_resume(
    finetune, digits_model, shouted_digits, cli, tmp_path
):
    run, val = tmp_path / "run", f"data.val={shouted_digits}"
    first = finetune(digits_model, val, "trainer.max_steps=1")
    assert "references are in upper case and the model's hypotheses in lower case" in first.stderr
    assert "WER 1.67%, CER" in first.stderr
    second = finetune(digits_model, val, "trainer.max_steps=2")
    assert SWITCH not in second.stderr
    assert "(transducer normalised WER" in second.stderr
    rows = metrics(run)
    assert [row["step"] for row in rows] == ["0", "1", "2"]
    for row in rows:
        assert float(row["val/dev/transducer_wer"]) < 0.2
        assert float(row["val/dev/transducer_wer_raw"]) >= 1
    scored = cli("evaluate", run, shouted_digits, "--json", "scoring.normalize=[case]").stdout
    assert json.loads(scored)["normalized"]["wer"] == best_wer(run)


@pytest.mark.parametrize("is_taught", [True, False])
def test_the_pretrained_model_is_not_the_best_of_a_run_that_teaches_punctuation(
    finetune, digits_model, shouted_digits, tmp_path, is_taught
):
    punctuated = shutil.copytree(shouted_digits, tmp_path / "punctuated")
    (punctuated / "text").write_text((punctuated / "text").read_text().lower().replace("\n", ".\n"))
    data = f"data.train={punctuated}", f"data.val={punctuated}", "vocabulary=extend"
    targets = () if is_taught else ("data.normalize=[punctuation]",)
    result = finetune(digits_model, *data, *targets, "optim.lr=0.5", "trainer.max_steps=1")
    assert "ended worse than it began: the normalised WER went from 1.67%" in result.stderr
    assert ("does not compete for best" in result.stderr) == is_taught
    assert load_bundle(tmp_path / "run").step == int(is_taught)


def test_a_run_that_has_ranked_by_the_raw_wer_goes_on_so(train, speech, tmp_path):
    run, val = tmp_path / "run", f"data.val={rewritten(speech, tmp_path / 'dev.jsonl', prose)}"
    assert SWITCH not in train(val, "trainer.max_steps=1", "scoring.normalize=[]").stderr
    # Make it a run of the first release, which had none of these keys.
    checkpoint = torch.load(run / "last.ckpt", weights_only=True)
    del checkpoint["training"]["data"]["normalizes_unasked"]
    torch.save(checkpoint, run / "last.ckpt")
    config = yaml.safe_load((run / "config.yaml").read_text())
    del config["scoring"], config["data"]["normalize"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    result = train(val, "trainer.max_steps=2")
    assert "Resuming from step 1" in result.stderr
    assert "normalised" not in result.stderr
    assert "val/dev/transducer_wer_raw" not in metrics(run)[0]


def test_edited_substitutions_do_not_join_the_old_ranking(train, tmp_path):
    (table := tmp_path / "table.txt").write_text("the => a\n")
    key = f"scoring.substitutions={table}"
    train(key, "trainer.max_steps=1")
    table.write_text("the =>\n")
    assert_refused(train(key, "trainer.max_steps=2"), "scoring.substitutions have changed")
    assert_refused(train(key, "scoring.normalize=[case]"), "scoring.normalize was auto")
    train(key, "trainer.max_steps=2", "checkpoint.accept_changed_data=true")
    assert [x["step"] for x in saved_state(tmp_path / "run")["validations"]["ranking"]] == [2]


def test_normalised_targets_train_the_model_that_plain_ones_do(train, speech, tmp_path):
    plain = rewritten(speech, tmp_path / "plain.jsonl", str, rows=30)
    marked = rewritten(speech, tmp_path / "marked.jsonl", prose, rows=30)
    write_rows(marked, [*read_rows(marked), read_rows(marked)[0] | {"text": "?!"}])
    keys = f"data.val={marked}", "trainer.max_steps=2"
    train(f"data.train={plain}", f"run_dir={tmp_path / 'plain'}", *keys)
    result = train(f"data.train={marked}", "data.normalize=[case,punctuation]", *keys)
    assert "1 with no text after data.normalize" in result.stderr
    assert "the training targets in lower case, and only the references are" in result.stderr
    expected, found = (load_bundle(tmp_path / f"{x}/last.safetensors") for x in ("plain", "run"))
    assert found.tokenizer.pieces == expected.tokenizer.pieces
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict())


def test_the_guard_on_characters_suggests_and_sees_normalised_targets(
    finetune, digits_model, speech, tmp_path
):
    data = rewritten(speech, tmp_path / "m.jsonl", lambda _: "One, two!", rows=2)
    keys = f"data.train={data}", f"data.val={data}", "trainer.max_steps=0"
    assert_refused(finetune(digits_model, *keys), "data.normalize=[case,punctuation] would")
    assert finetune(digits_model, *keys, "data.normalize=[case,punctuation]").returncode == 0


def test_targets_that_will_teach_a_model_to_drop_its_style_are_warned_of(
    finetune, digits_model, shouted_digits, tmp_path
):
    bundle = load_bundle(digits_model)
    proto = ModelProto.FromString(bundle.tokenizer.serialized)
    for piece in proto.pieces:  # it now writes "Zero, Zero," for "zero zero"
        if piece.piece.startswith("▁") and len(piece.piece) > 1:
            piece.piece = f"▁{piece.piece[1:].capitalize()},"
    model = tmp_path / "punctuating.safetensors"
    write_model_file(
        replace(bundle, tokenizer=SentencePieceTokenizer(proto.SerializeToString())), model
    )
    keys = f"data.val={shouted_digits}", "trainer.limit_val_batches=2", "trainer.max_steps=0"
    result = finetune(model, *keys, "vocabulary=extend", "scoring.normalize=[english]")
    assert "will teach it to drop its punctuation and capitalisation" in result.stderr
    assert "scored after normalising both sides: english" in result.stderr
    assert SWITCH not in result.stderr


@pytest.mark.slow
def test_all_ranks_choose_one_measure(on_ranks, digits_model, shouted_digits, speech, tmp_path):
    keys = f"data.train={speech}", f"data.val={shouted_digits}", f"run_dir={tmp_path / 'run'}"
    small = "data.batch_duration=12", "data.num_workers=0", "trainer.accelerator=cpu"
    # With one batch, rank 1 sees no hypothesis of its own.
    short = "trainer.limit_val_batches=1", "trainer.max_steps=1", "loss.backend=torch"
    result = on_ranks(2, "finetune", digits_model, *keys, *small, *short)
    assert (result.returncode, result.stderr.count(SWITCH)) == (0, 1), result.stderr
    assert best_wer(tmp_path / "run") < 0.2
