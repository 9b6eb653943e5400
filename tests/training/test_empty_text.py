"""data.keep_empty_text: rows of noise alone, whose target has no tokens."""

import json
import math

import pytest

from tests.helpers import assert_refused, metrics, read_rows, write_rows

KEEP = "data.keep_empty_text=true"


@pytest.fixture
def emptied(speech, tmp_path):
    """The speech with every `step`th transcript empty."""

    def write(step):
        rows = read_rows(speech)
        for row in rows[::step]:
            row["text"] = ""
        return write_rows(tmp_path / f"every-{step}.jsonl", rows)

    return write


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("heads", ["ctc", "transducer", "tdt"])
def test_batches_whose_rows_are_all_empty(train, emptied, speech, tmp_path, heads):
    noise = emptied(1)
    data = f"data.train=[{speech},{noise}]", "data.weights=[1,1000]", f"data.val={noise}"
    result = train(
        f"heads={heads}", KEEP, *data, "trainer.log_every_n_steps=1", "trainer.max_steps=2"
    )
    assert result.returncode == 0, result.stderr
    rows = metrics(tmp_path / "run")
    losses = [float(row[key]) for row in rows for key in ("train/loss", "val/loss") if row[key]]
    assert len(losses) > 2
    assert all(0 < loss < math.inf for loss in losses)


def test_empty_rows_are_kept_only_on_request_and_can_be_joined(train, emptied, tmp_path):
    keys = "heads=ctc", f"data.train={emptied(2)}", "data.augment.join_share=1"
    assert "15 with no text (data.keep_empty_text)" in train(*keys).stderr
    result = train(*keys, KEEP, f"run_dir={tmp_path / 'kept'}")
    assert (result.returncode, "kept in 30 utterances" in result.stderr) == (0, True)


def test_a_tokenizer_needs_some_text(train, emptied):
    assert_refused(train(KEEP, f"data.train={emptied(1)}"), "Every training transcript is empty")


def test_words_against_empty_references_are_insertions(cli, emptied, test_data, tmp_path):
    model, page = test_data / "nemo/fastconformer_hybrid.nemo", tmp_path / "report.html"
    found = json.loads(cli("evaluate", model, emptied(1), "--json", "--report", page).stdout)
    assert (found["utterances"], found["words"]) == (30, 0)
    assert found["wer"] == found["insertions"] > 0
