"""What a run makes of tags, spaces and Unicode forms, and what it says of them."""

from dataclasses import replace

import pytest

from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import write_model_file
from tests.helpers import assert_refused, read_rows, write_rows
from tests.test_targets import decomposed, target, users_tokenizer


@pytest.fixture
def saying(speech, tmp_path):
    def write(text):
        rows = [row | {"text": text} for row in read_rows(speech)]
        return write_rows(tmp_path / "said.jsonl", rows)

    return write


@pytest.fixture
def start(cli, speech, tmp_path):
    """Start a run whose tokenizer.path was trained on `texts`."""

    def run(data, texts, *keys):
        (path := tmp_path / "own.model").write_bytes(users_tokenizer(texts, "char").serialized)
        places = f"data.train={data}", f"data.val={speech}", f"run_dir={tmp_path / 'run'}"
        short = "size=micro", "heads=ctc", "trainer.max_steps=0", "trainer.limit_val_batches=0"
        return cli("train", *short, *places, f"tokenizer.path={path}", *keys)

    return run


def test_a_users_tokenizer_gets_its_jamo_and_whole_tags(start, saying, tmp_path):
    [text] = decomposed(["하나 [noise] <unk> 둘 {nose}"])
    result = start(saying(text), decomposed(["하나 둘 [noise]"]))
    assert "one token each: '[noise]' (30)" in result.stderr
    assert "left out of the targets: '<unk>' (30), '{nose}' (30)" in result.stderr
    assert target(load_bundle(tmp_path / "run").tokenizer, text) == "하나 [noise] 둘"


def test_train_refuses_a_tokenizer_that_cannot_write_its_text(start, saying, tmp_path):
    assert_refused(start(saying("one 둘"), ["one"]), "20.0%", "'둘' (30)", "tokenizer.path")
    assert not (tmp_path / "run").exists()
    result = start(saying("one 둘"), ["one"], "tokenizer.max_unknown_share=0.3")
    assert (result.returncode, result.stderr.count("cannot write these characters")) == (0, 1)


@pytest.mark.parametrize("vocabulary", ["keep", "extend", "replace"])
def test_a_tuned_model_writes_the_spaces_of_its_targets(
    finetune, pretrained, saying, tmp_path, vocabulary
):
    tokenizer = users_tokenizer(["¿abcdefghijklmnopqrstuvwxyz01234567?"], "char")
    model = tmp_path / "from-nemo.safetensors"
    bundle = replace(load_bundle(pretrained), tokenizer=tokenizer.attaching_punctuation())
    write_model_file(bundle, model)
    keys = f"vocabulary={vocabulary}", "trainer.max_steps=0", "trainer.limit_val_batches=0"
    tuned = finetune(*keys, model=model, data=saying(text := "a ¿b ? <unk> [noise]"))
    assert target(tuned.tokenizer, text) == "a ¿b ?" + " [noise]" * (vocabulary != "keep")


def test_a_language_model_has_no_part_of_a_tag(cli, pretrained, tmp_path):
    models = []
    for text in ("turn [noise] on <unk>", "turn on"):
        (tmp_path / "text.txt").write_text(text)
        result = cli("lm", pretrained, tmp_path / "text.txt", "-o", tmp_path / "lm.arpa")
        assert ("left out: '[noise]' (1), '<unk>' (1)" in result.stderr) == (not models)
        models.append((tmp_path / "lm.arpa").read_text())
    assert models[0] == models[1]
