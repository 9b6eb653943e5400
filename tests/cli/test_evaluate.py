"""What `evaluate` says beside its raw figures."""

import json
from dataclasses import replace

import pytest

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import BaseModel, write_model_file
from tests.helpers import assert_refused, read_rows, write_rows


@pytest.fixture(scope="module")
def model(test_data):
    return test_data / "nemo/fastconformer_hybrid.nemo"


@pytest.fixture(scope="module")
def rows(model, speech):
    """Whose references are the model's own hypotheses."""
    rows = read_rows(speech)[:6]
    found = asrkit.load(model).transcribe([row["audio_filepath"] for row in rows])
    return [row | {"text": x.text} for row, x in zip(rows, found, strict=True) if x.text]


@pytest.fixture
def prose(rows, tmp_path):
    texts = [row | {"text": f"{row['text'].capitalize()}."} for row in rows]
    return write_rows(tmp_path / "prose.jsonl", texts)


def test_only_a_plain_mismatch_adds_normalised_figures(cli, model, rows, prose, tmp_path):
    plain = write_rows(tmp_path / "plain.jsonl", rows)
    same, other = map(
        json.loads, cli("evaluate", model, plain, prose, "--json").stdout.splitlines()
    )
    assert (same["wer"], same["mismatch"], "normalized" in same) == (0, None, False)
    assert other["wer"] > other["normalized"]["wer"] == 0
    assert other["normalized"]["normalizers"] == ["case", "punctuation"]
    assert other["normalized"]["automatic"]
    text = cli("evaluate", model, prose, "--report", tmp_path / "report.html").stdout
    assert "normalised WER 0.00%" in text.splitlines()[0]
    for output in (text, (tmp_path / "report.html").read_text()):
        assert other["mismatch"] in output
        assert "scoring.normalize=[english]" in output


def test_what_is_asked_for_replaces_the_automatic_normaliser(cli, model, prose):
    raw = cli("evaluate", model, prose, "scoring.normalize=[]").stdout
    assert "normalised" not in raw
    assert "Case and punctuation count as errors" in raw
    cased = cli("evaluate", model, prose, "scoring.normalize=case").stdout
    assert "Even after normalising, only the references are punctuated" in cased


def test_english_leaves_out_references_that_it_empties(cli, model, rows, tmp_path):
    filler, wrong = rows[0] | {"text": "Hmm.", "id": "filler"}, rows[1] | {"id": "wrong"}
    wrong["text"] += " please"
    data, key = write_rows(tmp_path / "a.jsonl", [filler, wrong]), "scoring.normalize=[english]"
    result = cli("evaluate", model, data, key, "--json", "--report", tmp_path / "report.html")
    found = json.loads(result.stdout)
    assert (found["utterances"], found["normalized"]["utterances"]) == (2, 1)
    assert (found["normalized"]["insertions"], found["normalized"]["deletions"]) == (0, 1)
    page = (tmp_path / "report.html").read_text()
    assert "leave out 1 of the utterances" in page
    assert '<article><div><p class="note">wrong,' in page
    nothing = write_rows(tmp_path / "b.jsonl", [filler])
    assert_refused(cli("evaluate", model, nothing, key), nothing, "no score")


def test_a_result_names_the_file_and_step(cli, model, prose, tmp_path):
    (run := tmp_path / "<run>").mkdir()
    bundle = replace(load_bundle(model), step=1200, base=BaseModel("acme/digits"))
    write_model_file(bundle, best := run / "best.safetensors")
    for given, expected in ((run, [str(best), 1200]), (model, [str(model), None])):
        found = json.loads(cli("evaluate", given, prose, "--json").stdout)
        assert [found["model"], found["step"]] == expected
    text = cli("evaluate", run, prose, "--report", tmp_path / "report.html").stdout
    assert f"model: {best}, step 1,200, from acme/digits" in text
    assert "&lt;run&gt;/best.safetensors, step 1,200" in (tmp_path / "report.html").read_text()
    write_model_file(replace(bundle, interpolation=0.5), best)
    assert "step 1,200, interpolated at weight 0.5" in cli("evaluate", run, prose).stdout
