"""`align` on a long recording and on flawed text, with NeMo's digits model."""

import json
from itertools import accumulate

import numpy as np
import pytest
import soundfile

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus
from tests.helpers import assert_refused, write_rows

RATE, GAP = 8000, 0.4
NEVER_SAID = ["nobody", "has", "ever", "read", "this", "long", "heading", "aloud"]


@pytest.fixture(scope="module")
def model(test_data):
    return test_data / "nemo/fastconformer_hybrid.nemo"


@pytest.fixture(scope="module")
def recording(test_data, tmp_path_factory):
    """Twenty utterances, the last ten after five minutes: the file, and each one's row."""
    utterances = [x for x in open_corpus(test_data / "digits/dev") if x.text.count(" ") > 3][:20]
    gaps = [np.zeros(round(RATE * (300 if n == 9 else GAP))) for n in range(len(utterances))]
    clips = [np.r_[load_audio(x, RATE), gap] for x, gap in zip(utterances, gaps, strict=True)]
    path = str(tmp_path_factory.mktemp("long") / "long.wav")
    soundfile.write(path, np.concatenate(clips), RATE)
    starts = accumulate((len(clip) / RATE for clip in clips), initial=0)
    return path, [
        {"audio_filepath": path, "offset": start, "duration": x.duration, "text": x.text}
        for x, start in zip(utterances, starts, strict=False)
    ]


@pytest.fixture
def align(cli, model, tmp_path):
    def run(rows, *more, code=0):
        result = cli("align", model, write_rows(tmp_path / "m.jsonl", rows), *more)
        assert result.returncode == code, result.stderr
        return [*map(json.loads, result.stdout.splitlines())], result.stderr

    return run


def assert_within_their_rows(words, rows):
    own = [row for row in rows for _ in row["text"].split()]
    assert [x["word"] for x in words] == " ".join(row["text"] for row in rows).split()
    for word, row in zip(words, own, strict=True):
        # The model starts a word up to a second early after silence.
        assert row["offset"] - 1 < word["start"] < row["offset"] + row["duration"] + GAP / 2


@pytest.mark.parametrize("head", ["ctc", "transducer"])
def test_a_long_recording_has_each_word_where_it_was_said(align, recording, head):
    path, rows = recording
    text = " ".join(row["text"] for row in rows)
    [found], _ = align([{"audio_filepath": path, "text": text}], f"decoding.head={head}")
    assert found["text"] == text
    assert_within_their_rows(found["words"], rows)


def test_passages_that_one_side_lacks_are_marked_and_move_no_other_word(align, recording):
    path, rows = recording
    written, unwritten = [*rows[:14], *rows[15:]], rows[14]
    before, after = (" ".join(x["text"] for x in part).split() for part in (rows[:4], written[4:]))
    text = " ".join([*before, *NEVER_SAID, *after])
    [found], warnings = align([{"audio_filepath": path, "text": text}], "--otc")
    added = found["words"][len(before) : -len(after)]
    assert [(x["word"], x["start"], x["unsupported"]) for x in added] == [
        (word, None, True) for word in NEVER_SAID
    ]
    assert f"{len(NEVER_SAID)} of its {len(text.split())} words have no times" in warnings
    said = [word for word in found["words"] if word not in added]
    assert_within_their_rows(said, written)
    assert sum("unsupported" in word for word in said) < 0.05 * len(said)
    longest = max(found["untranscribed"], key=lambda span: span["end"] - span["start"])
    assert longest["start"] == pytest.approx(unwritten["offset"], abs=0.6)
    assert longest["end"] == pytest.approx(unwritten["offset"] + unwritten["duration"], abs=0.6)


def test_a_long_row_with_another_text_is_named_and_the_rest_are_written(align, recording):
    path, rows = recording
    wrong = {"audio_filepath": path, "text": " ".join(NEVER_SAID * 9)}
    [failed, found], errors = align([wrong, rows[0]], code=1)
    assert "m.jsonl:1: the model hears almost nothing of its text" in errors
    assert (failed["words"], found["text"]) == ([], rows[0]["text"])


def test_a_long_row_may_have_an_empty_text_as_a_short_one_may(align, recording):
    path, rows = recording
    [short, long], _ = align(
        [rows[0] | {"text": ""}, {"audio_filepath": path, "text": ""}], "--otc"
    )
    assert short["words"] == long["words"] == []
    assert long["untranscribed"][-1]["end"] > rows[-1]["offset"]


def test_otc_marks_a_wrong_word_and_a_missing_one(align, recording):
    row = recording[1][0]
    first, _, *rest = row["text"].split()
    texts = row["text"], " ".join([first, "sevenfive", *rest]), " ".join([first, *rest])
    rows = [row | {"text": text} for text in texts]
    (right, wrong, missing), _ = align(rows, "--otc")
    [plain], _ = align(rows[:1])
    assert right == plain
    assert [x["word"] for x in wrong["words"] if x.get("unsupported")] == ["sevenfive"]
    assert wrong["words"][1]["confidence"] == 0
    [span], word = missing["untranscribed"], right["words"][1]
    assert span["start"] < word["end"]
    assert word["start"] < span["end"] <= right["words"][2]["start"]


def test_otc_needs_a_ctc_head(cli, model, recording, tmp_path):
    data = write_rows(tmp_path / "m.jsonl", recording[1][:1])
    assert_refused(cli("align", model, data, "--otc", "decoding.head=transducer"), "a CTC head")
