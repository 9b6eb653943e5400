"""`asrkit score`, on one file and on two."""

import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jiwer
import pytest
import sacrebleu

from asrkit.evaluation import markup
from asrkit.evaluation.curves import ticks
from tests.browser import needs_browser, run_in_page
from tests.data.stores import web_server
from tests.helpers import assert_refused, read_rows, write_rows

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
NASTY = "</script><script>alert(1)</script> http://x/?<b>"


def system(wer, seed, count=80):
    """The same references each time, of eight speakers."""
    said, heard = random.Random(0), random.Random(seed)
    rows = []
    for n in range(count):
        words = said.choices(WORDS, k=said.randint(4, 12))
        guess = " ".join("oh" if heard.random() < wer else word for word in words)
        row = {"id": f"u{n}", "audio_filepath": f"gone/{n // 2}.wav", "offset": 5.0 * (n % 2)}
        row |= {"duration": 1 + n % 4, "speaker": f"s{n % 8}"}
        rows.append(row | {"text": " ".join(words), "pred_text": guess})
    return rows


def without(rows, *keys):
    return [{key: x for key, x in row.items() if key not in keys} for row in rows]


def sides(rows):
    return [row["text"] for row in rows], [row["pred_text"] for row in rows]


@pytest.fixture
def score(cli, tmp_path):
    """Lists of rows become a.jsonl and b.jsonl."""

    def run(*arguments):
        names = iter(["a.jsonl", "b.jsonl"])
        given = (write_rows(tmp_path / next(names), x) if type(x) is list else x for x in arguments)
        return cli("score", *given)

    return run


@pytest.fixture
def scored(score):
    def run(*arguments):
        result = score(*arguments, "--json")
        assert result.returncode == 0, result.stderr
        return [*map(json.loads, result.stdout.splitlines())]

    return run


def test_two_texts_are_all_that_a_row_needs(scored, tmp_path):
    rows = [{"text": x["text"], "pred_text": x["pred_text"], "wer": 9} for x in system(0.2, 1)]
    rows[0]["pred_text"] = ""
    skipped = {"text": "a", "_skipme": True}
    [found] = scored([*rows, skipped], "--report", tmp_path / "r.html")
    assert found["wer"] == pytest.approx(jiwer.wer(*sides(rows)))
    assert found["cer"] == pytest.approx(jiwer.cer(*sides(rows)))
    page = (tmp_path / "r.html").read_text()
    assert ("line 80," in page, "nan s" in page, "by duration" in page) == (True, False, False)


def test_texts_are_read_as_a_manifests_are(scored):
    rows = [{"Sentence": " cafe\u0301\tnoir ", "Pred_Text": "café  noir"}]
    [found] = scored([*rows, {"text": 42, "pred_text": 42}])
    assert (found["words"], found["wer"], found["cer"]) == (3, 0, 0)


def test_nemos_output_is_scored_as_it_is(scored):
    """Its WER of words against an empty reference is infinite, which is not valid JSON."""
    rows = without(system(0.2, 1, 9), "id", "speaker")
    rows[0]["text"] = ""
    rates = dict.fromkeys(["wer", "ins_rate", "del_rate", "sub_rate"], float("inf"))
    [found] = scored([x | rates | {"tokens": 3, "word": [{"word": "oh"}]} for x in rows])
    assert found["wer"] == pytest.approx(jiwer.wer(*sides(rows)))


def test_translations_get_bleu_and_are_not_compared(score, scored):
    def tasks(seed):
        english = [x | {"source_lang": "en", "target_lang": "en"} for x in system(0.1, seed)]
        return english, [x | {"source_lang": "en", "target_lang": "de"} for x in system(0.4, seed)]

    (english, german), other = tasks(1), tasks(2)
    first, second, third = scored(english + german, other[1] + other[0])
    references, hypotheses = sides(german)
    assert first["bleu"] == pytest.approx(sacrebleu.corpus_bleu(hypotheses, [references]).score)
    assert first["wer"] == pytest.approx(jiwer.wer(*sides(english)))
    assert third["difference"] == pytest.approx(second["wer"] - first["wer"])
    assert_refused(score(english, german), "b.jsonl:1", "to translate")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"pred_text": None}, '"pred_text" is null'),
        ({"pred_text": ["a"]}, '"pred_text" cannot be'),
        ({"pred_text": "a " * 60_000}, "limit is 100,000"),
        ({"text": None}, '"text" is null'),
        ({"offset": "soon"}, '"offset" cannot be'),
        ({"asrkit": 3}, '"asrkit" cannot be'),
    ],
)
def test_a_bad_row_is_named(score, change, phrase):
    rows = system(0.1, 1, 3)
    rows[1] |= change
    assert_refused(score(rows), "a.jsonl:2", phrase)


def test_what_cannot_be_scored_is_refused(score, tmp_path):
    rows = system(0.1, 1, 3)
    assert_refused(score(without(rows, "pred_text")), "a.jsonl:1", '"pred_text" is missing')
    assert_refused(score(without(rows, "text")), "a.jsonl:1", '"text" is missing')
    assert_refused(score([]), "no row")
    assert_refused(score(tmp_path / "absent.jsonl"), "cannot read")
    assert_refused(score(rows, "decoding.beam=4"), "decoding")
    assert_refused(score(rows, "--report", tmp_path / "r.txt"), ".html")
    page = write_rows(tmp_path / "rows.html", rows)
    assert_refused(score(rows, page, "--report", page), "is an input")


def test_pseudo_labels_do_not_pass_for_a_perfect_system(score):
    labels = [row | {"confidence": 0.9} for row in system(0, 1, 4)]
    counted = [row | {"errors": 0, "wer": 0} for row in labels]
    assert_refused(score(labels), "a.jsonl:1", "pseudo-labels")
    assert_refused(score(counted[:3] + labels[3:]), "a.jsonl:4", "1 of the 4")
    assert "equals its reference" in score(counted).stdout
    assert "equals its reference" in score(without(labels, "confidence"), "--json").stderr
    mixed = [labels[0] | {"pred_text": "oh"}, *labels[1:]]
    assert "flatters its model" in score(mixed).stdout
    uncut = score(without(mixed, "offset"))
    assert (uncut.returncode, "flatters" in uncut.stdout) == (0, False)


def test_the_difference_in_figures_and_in_words(score, scored):
    good, bad = system(0.05, 1), system(0.3, 2)
    first, second, third = scored(good, bad)
    assert third["difference"] == pytest.approx(second["wer"] - first["wer"])
    assert 0 < third["difference_interval"][0] < third["difference"]
    assert (third["p_value"] < 0.001, third["resampled"]) == (True, "speakers")
    assert re.search(r"is real: \S+b.jsonl is better", score(bad, good).stdout)
    assert "may be chance" in score(good, system(0.05, 3)).stdout
    same = scored(good, good)[2]
    assert (same["difference"], same["difference_interval"], same["p_value"]) == (0, [0, 0], 1)


def test_what_one_speaker_shows_is_not_said_of_all(score, scored):
    good = system(0.05, 1)
    uneven = [b if b["speaker"] == "s0" else a for a, b in zip(good, system(0.9, 2), strict=True)]
    assert "may not hold for other speakers: these 8" in score(good, uneven).stdout
    assert scored(without(good, "speaker"), uneven)[2]["p_value"] > 0.2
    for label in ({"speaker": None}, {"speaker": "only"}):
        third = scored(*([row | label for row in rows] for rows in (good, uneven)))[2]
        assert (third["p_value"] < 0.05, third["resampled"]) == (True, "utterances")


def test_rows_are_paired_in_any_order(scored, tmp_path):
    """All references are one, so only the right pairs give the same p-value."""
    first, second = ([x | {"text": "one two"} for x in system(0.5, n)] for n in (1, 2))
    first, second = without(first, "speaker"), without(second, "speaker")
    expected, shuffled = scored(first, second)[2], random.Random(0).sample(second, len(second))
    assert scored(first, without(shuffled, "audio_filepath"))[2] == expected
    for folder in ("./", f"{tmp_path}/", "C:\\elsewhere\\"):
        moved = [x | {"audio_filepath": folder + x["audio_filepath"]} for x in shuffled]
        assert scored(first, without(moved, "id"))[2] == expected
    assert scored(first, without(second, "id", "audio_filepath"))[2] == expected


def test_files_that_do_not_pair_are_refused(score):
    first, second = system(0.1, 1, 6), system(0.1, 2, 6)
    assert_refused(score(first, second[:4]), "a.jsonl:5", "u4", "lacks 2 of these 6")
    assert_refused(score(first[1:], second), "b.jsonl:1", "u0")
    assert_refused(score(first, [*second, second[2]]), "b.jsonl:7", "also on line 3")
    assert "left out: 1" in score([*second, {"_skipme": 1}]).stdout
    assert "scored again: 1" in score([*second, second[2]]).stdout
    other = [*second[:5], second[5] | {"text": second[5]["text"] + " ten"}]
    assert_refused(score(first, other[::-1]), "b.jsonl:1", "a.jsonl:6", "... ten")
    bare = without(second, "id", "audio_filepath")
    assert_refused(score(first, bare[::-1]), "b.jsonl:1", "by position")
    assert_refused(score(first, bare[:5]), "has 5 rows")


def test_both_files_are_normalised_if_one_needs_it(score, scored):
    plain = system(0.1, 1)
    prose = [row | {"pred_text": f"{row['pred_text'].capitalize()}."} for row in plain]
    first, second, third = scored(plain, prose)
    assert first["normalized"] == second["normalized"]
    assert third["difference"] > third["normalized"]["difference"] == 0
    assert "is real" not in score(plain, prose).stdout
    plain[3]["text"] = prose[3]["text"] = "hmm"
    third = scored(plain, prose[::-1], "scoring.normalize=[english]")[2]
    assert (third["utterances"], third["normalized"]["utterances"]) == (80, 79)
    assert third["normalized"]["difference_interval"] == [0, 0]


def test_it_loads_no_torch_and_plays_only_files_on_disk(speech, tmp_path):
    clip = Path(shutil.copy(read_rows(speech)[0]["audio_filepath"], tmp_path)).name
    command = {"audio_filepath": f"touch {tmp_path}/ran", "asrkit": {"command": True}}
    with web_server(tmp_path) as server:
        places = [{"audio_filepath": x} for x in (clip, "gone.wav", f"{server.url}/{clip}")]
        rows = [x | {"text": "one", "pred_text": "oh"} for x in (*places, command)]
        arguments = write_rows(tmp_path / "a.jsonl", rows), "--report", tmp_path / "r.html"
        code = "import sys, asrkit.cli.main as m; sys.exit(m.main() or 'torch' in sys.modules)"
        assert subprocess.run([sys.executable, "-c", code, "score", *arguments]).returncode == 0
        assert not server.sent
    assert (tmp_path / "r.html").read_text().count("<audio") == 1
    assert not (tmp_path / "ran").exists()


def test_a_page_says_what_it_leaves_out(score, tmp_path, monkeypatch):
    monkeypatch.setattr(markup, "MAX_LISTED", 30)
    score(system(0.1, 1), "--report", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert (page.count("<article"), "only the first 30 of 80" in page) == (30, True)


@pytest.mark.parametrize(
    ("highest", "step", "top"),
    [
        (1437, 500, 1500),
        (100, 20, 100),
        (0.3, 0.05, 0.3),
        (4, 1, 4),
        (61, 20, 80),
        (0.07, 0.02, 0.08),
    ],
)
def test_ticks_are_round(highest, step, top):
    assert (ticks(highest)[1], ticks(highest)[-1]) == pytest.approx((step, top))


SEARCH_AND_SORT = """
const box = page.querySelector("input");
const [confusions, speakers, , changed] = all(".list"), own = all(".list")[7];
const visible = (list, items) => [...list.querySelectorAll(items)].filter(x => x.offsetParent);
const ids = list => visible(list, "article").map(x => x.textContent.split(",")[0]);
const column = (list, n) => visible(list, "tbody tr").map(row => row.cells[n].textContent);
const find = text => { box.value = text; box.dispatchEvent(new Event("input")); return ids(own); };
const seen = { first: ids(own).length, scripts: all("script").length, bold: all("b").length };
seen.changed = [ids(changed)[0], column(confusions, 0)[0]];
seen.found = ["U299", "rare  phrase here", "rare frays here", "<script>", "absent"].map(find);
find("s3");
seen.speakers = column(speakers, 0);
find("");
seen.sorted = [0, 4, 4].map(n => {
  speakers.querySelectorAll("th")[n].click();
  return column(speakers, n);
});
const menu = own.querySelector("select");
menu.value = "order in the file";
menu.dispatchEvent(new Event("change"));
own.querySelector("output + button").click();
seen.all = ids(own);
find("كتاب");
const word = page.createRange(), cell = visible(all(".list")[4], "td")[0].firstChild;
seen.lefts = ["كتاب", "كاتب"].map(text => {
  word.setStart(cell, cell.data.indexOf(text));
  word.setEnd(cell, cell.data.indexOf(text) + text.length);
  return word.getBoundingClientRect().left;
});
return seen;"""


@needs_browser
def test_search_and_sorting_in_a_browser(score, tmp_path):
    first, second = system(0.3, 1, 300), system(0.3, 2, 300)
    first[299]["pred_text"] = first[299]["text"]  # so it is not among those shown at first
    second[5]["pred_text"] += " um" * 40
    for rows in (first, second):
        rows[7] |= {"text": "a rare phrase here", "pred_text": "a rare frays here"}
        rows[8] |= {"text": NASTY, "pred_text": NASTY}
        rows[9] |= {"text": "كتاب", "pred_text": "كاتب"}
    assert score(first, second, "--report", tmp_path / "r.html").returncode == 0
    seen = run_in_page(tmp_path / "r.html", SEARCH_AND_SORT)
    assert (seen["first"], seen["scripts"], seen["bold"]) == (200, 1, 0)
    assert seen["changed"] == ["u5", "(inserted) → um"]
    assert seen["found"] == [["u299"], ["u7"], ["u7"], ["u8"], []]
    assert seen["speakers"] == ["s3"]
    names, down, up = seen["sorted"]
    assert names == [f"s{n}" for n in range(8)]
    assert (down, up) == (sorted(up, key=float, reverse=True), sorted(down, key=float))
    assert seen["all"] == [row["id"] for row in first]
    assert seen["lefts"][0] < seen["lefts"][1]  # the reference, to the left of the arrow
