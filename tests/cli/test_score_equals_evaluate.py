"""`score` on the file of `evaluate -o` gives the figures and the report that `evaluate` gave."""

import json
import re

import pytest

from tests.cli.test_resuming import noise, write_babbling_model
from tests.helpers import read_rows, write_rows

MODEL_KEYS = {"model", "step", "interpolation", "base_model", "head"}
OF_THE_DECODING = {"rtfx", "prompts", "translations_left_out"}
TEXTS = [
    "Mr. A, b!",
    "",
    "hmm",
    "Cafe\u0301  中文。",
    "<b>A</b> & b",
    "\x1b[1m 2 C.",
    *["A b, c."] * 6,
]


def tables_and_utterances(page):
    """With their audio."""
    parts = re.findall("<table>.*?</table>|<article.*?</article>", page.read_text(), re.DOTALL)
    assert any("<audio" in part for part in parts)
    return parts


@pytest.fixture
def agreed(cli, tmp_path):
    """Checks that the two commands agree, and returns `score`'s figures."""

    def run(model, rows, *keys):
        data, out = write_rows(tmp_path / "data.jsonl", rows), tmp_path / "out.jsonl"
        pages = tmp_path / "evaluated.html", tmp_path / "scored.html"
        first = cli("evaluate", model, data, "-o", out, "--json", "--report", pages[0], *keys)
        second = cli("score", out, "--json", "--report", pages[1], *keys)
        evaluated = json.loads(first.stdout.replace(data.name, out.name))
        scored = json.loads(second.stdout)
        expected = {key: x for key, x in evaluated.items() if key not in OF_THE_DECODING}
        assert scored == expected | dict.fromkeys(MODEL_KEYS)
        assert tables_and_utterances(pages[0]) == tables_and_utterances(pages[1])
        assert first.stderr.count("Not scored") == second.stderr.count("Not scored")
        return scored

    return run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_babbling_model(tmp_path_factory.mktemp("model") / "m.safetensors")


@pytest.fixture
def rows(tmp_path):
    return [
        {"id": f"u{n}", "audio_filepath": noise(tmp_path / f"{n}.wav", 0.5 + n % 2, n).name}
        | {"duration": 0.5 + n % 2, "text": text, "speaker": n % 3}
        for n, text in enumerate(TEXTS)
    ]


@pytest.mark.parametrize("normalize", ["auto", "[]", "[english]"])
def test_with_normalisers_and_an_unreadable_row(agreed, model, rows, tmp_path, normalize):
    (tmp_path / "7.wav").write_bytes(b"no audio")
    (table := tmp_path / "table").write_text("b => a")
    keys = [f"scoring.substitutions={table}"] * (normalize == "[english]")
    found = agreed(model, rows, f"scoring.normalize={normalize}", *keys)
    assert (found["utterances"], found["unreadable"]) == (len(rows) - 1, 1)
    assert found["wer_interval"]
    assert ("mer" in found, "normalized" in found) == (True, normalize != "[]")


def test_with_languages_that_the_model_ignores(agreed, model, rows):
    rows[0] |= {"source_lang": "en", "target_lang": "de"}
    rows[1] |= {"target_lang": "en"}
    assert agreed(model, rows)["utterances"] == len(rows)


def test_with_prompts_and_translations(agreed, speech, test_data):
    model = test_data / "nemo/canary2_aggregate.nemo"
    tasks = [{}, {"source_lang": "en", "target_lang": "de", "pnc": "yes"}, {"pnc": "no"}]
    clips = read_rows(speech)[:2]
    rows = [x | task for x in clips for task in tasks]
    found = agreed(model, [x | {"id": n} for n, x in enumerate(rows)])
    assert [x["utterances"] for x in found["tasks"]] == [4, 2]
    assert {"bleu", "faulty"} <= found.keys()
