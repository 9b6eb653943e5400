"""Beams, fusion, formats, long audio, alignment and the report, on NeMo's digits model."""

import base64
import html
import io
import json
import re
from collections import Counter

import jiwer
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import asrkit
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.audio.levels import HOP
from asrkit.data.audio.loading import load_audio
from asrkit.data.audio.vad import find_chunks
from asrkit.data.index import open_corpus
from asrkit.inference.aligning.utterance import spell_out
from asrkit.inference.formats import lines_of, subtitles
from asrkit.inference.transcript import Transcript, Word
from asrkit.text.sentencepiece import SentencePieceTokenizer
from asrkit.types import Hypothesis
from tests.browser import needs_browser, run_in_page
from tests.helpers import assert_refused, micro_model, read_rows, write_rows

NASTY = "<script>alert(1)</script> a-->b {\\an8} x\n\n00:00:09,000 --> &amp;"


@pytest.fixture(scope="module")
def model(test_data):
    return test_data / "nemo/fastconformer_hybrid.nemo"


@pytest.fixture(scope="module")
def dev(test_data):
    return test_data / "digits/dev"


def scored(cli, *arguments):
    result = cli("evaluate", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("head", ["transducer", "ctc"])
def test_a_beam_with_and_without_a_language_model(cli, test_data, dev, tmp_path, head):
    model, lm = test_data / "nemo/parakeet_tdt_ctc.nemo", tmp_path / "données (1).arpa.gz"
    assert cli("lm", model, test_data / "digits/train", "-o", lm).returncode == 0
    shared = model, dev, f"decoding.head={head}"
    beam = scored(cli, *shared, "decoding.beam=4")
    assert beam["wer"] <= scored(cli, *shared)["wer"]
    assert scored(cli, *shared, "decoding.beam=4", f"decoding.lm={lm}")["cer"] <= beam["cer"] + 0.01
    idle = scored(cli, *shared, "decoding.beam=4", f"decoding.lm={lm}", "decoding.lm_weight=0")
    assert idle | {"rtfx": 0} == beam | {"rtfx": 0}


@pytest.mark.parametrize("beam", [1, 4])
def test_boosting_and_nbest(cli, model, dev, tmp_path, beam):
    (phrases := tmp_path / "phrases.txt").write_text("Nine nine\n\n")
    keys = f"decoding.beam={beam}", f"decoding.nbest={beam}", "--format=jsonl"
    plain, boosted = (
        [*map(json.loads, cli("transcribe", model, dev, *keys, *more).stdout.splitlines())]
        for more in ([], [f"decoding.boost={phrases}", "decoding.boost_weight=4"])
    )
    counts = [sum(row["text"].count("nine nine") for row in rows) for rows in (plain, boosted)]
    assert counts[1] > counts[0]
    assert all(("nbest" in row) == (beam > 1) for row in plain)
    assert beam == 1 or all(row["nbest"][0]["text"] == row["text"] for row in plain)
    assert beam == 1 or max(len(row["nbest"]) for row in plain) == 4
    phrases.write_text("nine\nnueve ñ")
    assert_refused(cli("transcribe", model, dev, f"decoding.boost={phrases}"), "phrases.txt:2", "ñ")


@pytest.mark.parametrize(
    ("argument", "phrase"),
    [
        ("decoding.nbest=2", "jsonl"),
        ("decoding.lm_weight=1", "without decoding.lm"),
        ("decoding.lm=absent.arpa", "absent.arpa"),
        ("decoding.window=0.1", "seconds from 1"),
        ("scoring.normalize=case", "scoring.normalize has no effect without --format manifest"),
        ("--format=srt", "one recording"),
    ],
)
def test_bad_arguments(cli, model, dev, argument, phrase):
    assert_refused(cli("transcribe", model, dev, argument), phrase)


@given(st.lists(st.integers(0, 9), max_size=12))
def test_any_tokens_give_a_time_and_a_confidence_for_each_word(tokens):
    tokenizer = SentencePieceTokenizer.train(
        ["ab ab, ba b"], kind="bpe", size=10
    ).attaching_punctuation()
    tokens = [token % len(tokenizer) for token in tokens]
    hypothesis = Hypothesis(tokens, [n // 2 for n in range(len(tokens))], [-0.5] * len(tokens), 0)
    bundle = ModelBundle(micro_model(), tokenizer, {})  # with frames of 0.08 s
    found = Transcript.from_hypothesis("", hypothesis, 6400, bundle)
    assert (
        [word.word for word in found.words]
        == found.text.split()
        == tokenizer.decode(tokens).split()
    )
    assert all(0 <= w.start < w.end <= 0.4 and 0 < w.confidence <= 1 for w in found.words)


@given(
    st.lists(st.tuples(st.sampled_from([-90, -50, -20]), st.integers(1, 400)), max_size=12),
    st.floats(1, 9),
)
def test_chunks_fit_the_window_and_hold_all_sound(stretches, window):
    levels = np.array([level for level, hops in stretches for _ in range(hops)], float)
    covered = np.zeros(len(levels), int)
    for start, end in find_chunks(levels, window):
        assert 0 < end - start <= window + 1e-6
        covered[round(start / HOP) : round(end / HOP)] += 1
    assert covered.max(initial=0) <= 1
    assert covered[levels > max(-90, levels.max(initial=-90) - 10)].all()


@pytest.fixture(scope="module")
def long_audio(dev, tmp_path_factory):
    """The dev set joined, then silence, and at minute 5 the first clip again."""
    utterances, folder = list(open_corpus(dev)), tmp_path_factory.mktemp("long")
    clips = [load_audio(utterance, 8000) for utterance in utterances]
    silence = np.zeros(300 * 8000 - sum(map(len, clips)))
    soundfile.write(
        folder / "long.flac", np.concatenate([*clips, silence, clips[0], silence]), 8000
    )
    soundfile.write(folder / "clip.flac", clips[0], 8000)
    return folder, " ".join(utterance.text for utterance in [*utterances, utterances[0]])


def test_long_audio_keeps_its_words_and_times(cli, model, long_audio, tmp_path):
    folder, reference = long_audio
    (tmp_path / "broken.flac").write_bytes((folder / "long.flac").read_bytes()[:400_000])
    files = folder / "long.flac", tmp_path / "broken.flac", folder / "clip.flac"
    result = cli("transcribe", model, *files, "decoding.window=6", "--format=jsonl")
    assert (result.returncode, result.stderr.count("error: ")) == (1, 1)
    long, broken, clip = map(json.loads, result.stdout.splitlines())
    assert "broken.flac" in broken["error"]
    assert jiwer.wer(reference, long["text"]) < 0.04
    late = [word for word in long["words"] if word["start"] > 200]
    assert [word["word"] for word in late] == clip["text"].split()
    starts = [word["start"] + 300 for word in clip["words"]]
    assert [word["start"] for word in late] == pytest.approx(starts, abs=0.161)
    samples, rate = soundfile.read(files[0])
    [from_array] = asrkit.load(model, window=6).transcribe(samples, sample_rate=rate)
    assert jiwer.wer(reference, from_array.text) < 0.04


@pytest.fixture(scope="module")
def long_text(model, long_audio):
    return asrkit.load(model, window=6).transcribe(long_audio[0] / "long.flac")[0].text


@pytest.mark.parametrize("kind", ["srt", "vtt", "ctm"])
def test_formats_hold_every_word_in_order(cli, model, long_audio, long_text, tmp_path, kind):
    arguments = "transcribe", model, long_audio[0] / "long.flac", "decoding.window=6"
    assert cli(*arguments, "-o", tmp_path / f"out.{kind}").returncode == 0
    text = (tmp_path / f"out.{kind}").read_text()
    assert re.findall(r"(?<!\S)[a-z]+(?!\S)", text) == long_text.split()
    if kind != "ctm":
        times = re.findall(r"\d\d:\d\d:\d\d" + (",", r"\.")[kind == "vtt"] + r"\d{3}", text)
        assert times == sorted(times)
        assert times[-1].startswith("00:05:0")
        assert max(map(len, text.splitlines())) <= 42


@pytest.mark.parametrize("noise_db", [-70, -60])
def test_a_long_pause_with_a_noise_floor_gives_no_words(model, dev, noise_db):
    first, second = (load_audio(open_corpus(dev)[row], 8000) for row in (1, 2))
    audio = np.concatenate([first, np.zeros(40 * 8000), second])
    audio += 10 ** (noise_db / 20) * np.random.default_rng(0).standard_normal(len(audio))
    [found] = asrkit.load(model, window=6).transcribe(audio, sample_rate=8000)
    assert found.words[0].start < 1 and found.words[-1].start > 40  # noqa: PT018
    assert not [word for word in found.words if len(first) / 8000 + 0.5 < word.start < 40]


def test_a_missing_file_fails_alone_and_ctm_keeps_a_files_parts_apart(
    cli, model, long_audio, tmp_path
):
    long, clip = (str(long_audio[0] / name) for name in ("long.flac", "clip.flac"))
    rows = [{"audio_filepath": long, "offset": 300, "duration": soundfile.info(clip).duration}]
    result = cli(
        "transcribe",
        model,
        clip,
        "take=2.wav",
        write_rows(tmp_path / "m.jsonl", rows),
        "--format=ctm",
    )
    assert (result.returncode, "take=2.wav" in result.stderr) == (1, True)
    starts = [float(line.split()[2]) for line in result.stdout.splitlines()]
    half = len(starts) // 2
    assert starts[half:] == pytest.approx([start + 300 for start in starts[:half]])


def test_text_without_spaces_is_cut_into_cues():
    text = "你好，世界。" * 3 + "字" * 100
    cues = subtitles([Word(text, 0.0, 30.0, 1.0)], "srt").split("\n\n")
    assert "".join("".join(cue.split("\n", 2)[2].split()) for cue in cues) == text
    assert len(cues) > 5


def test_alignment_spells_each_word_in_the_models_case():
    tokenizer, unknown = (
        SentencePieceTokenizer.train(['he said "ok" - so'], kind="char", size=20),
        Counter(),
    )
    tokens, words = spell_out(tokenizer.attaching_punctuation(), 'HE said "Ok" - 42', unknown)
    spelt = [(word, tokenizer.decode(tokens[span])) for word, span in words]
    assert spelt == [("HE", "he"), ("said", "said"), ('"Ok"', '"ok"'), ("-", "-"), ("42", "")]
    assert unknown == Counter("42")


def test_users_text_stays_text_in_subtitles_and_ctm():
    words = [Word(NASTY, 1.0, 1.5, 1.0), Word("end", 9.0, 9.5, 1.0)]
    for kind in ("srt", "vtt"):
        text = subtitles(words, kind)
        assert (text.count("-->"), text.count("\n\n")) == (2, 1 + (kind == "vtt"))
        assert not re.search(r"<[a-z/]", text)
        shown = html.unescape(text) if kind == "vtt" else text.replace("\N{WORD JOINER}", "")
        assert "".join(NASTY.split()) in "".join(shown.split())
    assert (
        lines_of(Transcript("a b\nc", "", words[1:]), "ctm") == "a_b_c 1 9.000 0.500 end 1.0000\n"
    )


@pytest.mark.parametrize("head", ["transducer", "ctc"])
def test_alignment_agrees_with_decoding_and_keeps_the_spelling(
    cli, model, long_audio, tmp_path, head
):
    clip, key = str(long_audio[0] / "clip.flac"), f"decoding.head={head}"
    decoded = json.loads(cli("transcribe", model, clip, key, "--format=jsonl").stdout)
    rows = [{"audio_filepath": clip, "text": decoded["text"].title() + "!"}]
    rows.append({"audio_filepath": clip, "text": "one two " * 99, "offset": 0, "duration": 0.01})
    result = cli("align", model, write_rows(tmp_path / "m.jsonl", rows), key)
    assert (result.returncode, "m.jsonl:2: its text has more tokens" in result.stderr) == (1, True)
    words = json.loads(result.stdout.splitlines()[0])["words"]
    assert [word["word"] for word in words] == rows[0]["text"].split()
    assert [word["start"] for word in words] == [word["start"] for word in decoded["words"]]


def test_raw_and_normalised_figures(cli, model, long_audio, tmp_path):
    clip = str(long_audio[0] / "clip.flac")
    words = cli("transcribe", model, clip).stdout.split()
    text = f"Üh, {' '.join(words).upper()}."
    data = write_rows(tmp_path / "m.jsonl", [{"audio_filepath": clip, "text": text}])
    (table := tmp_path / "table.txt").write_text("u\u0308h =>\n")
    keys = "scoring.normalize=[case,punctuation]", f"scoring.substitutions={table}"
    found = scored(cli, model, data, *keys)
    assert (found["wer"], found["normalized"]["wer"], found["normalized"]["words"]) == (
        1,
        0,
        len(words),
    )
    assert "normalised: WER 0.00%" in cli("evaluate", model, data, *keys).stdout
    assert_refused(cli("evaluate", model, data, "scoring.normalize=[cases]"), "punctuation")


PROBE = """
const colour = tag => getComputedStyle(page.querySelector(`article ${tag}`)).color;
return {
  scripts: all("script").length, charts: all("svg").length, players: all("audio").length,
  source: page.querySelector("audio").src, colours: [colour("del"), colour("p[dir]")],
  first: page.querySelector("article").textContent, text: page.body.textContent,
  outside: all("[href], [src]:not([src^='data:'])").length,
};"""


@needs_browser
def test_the_report_in_a_browser(cli, train, speech, tmp_path):
    train()
    rows = read_rows(speech)
    rows[9] |= {"text": f"{NASTY} and a few words more", "id": NASTY, "speaker": NASTY}
    data = write_rows(tmp_path / "<b>.jsonl", rows)
    assert (
        cli("evaluate", tmp_path / "run", data, "--report", tmp_path / "report.html").returncode
        == 0
    )
    page = run_in_page(tmp_path / "report.html", PROBE)
    assert [page[key] for key in ("scripts", "outside", "charts", "players")] == [1, 0, 2, 30]
    assert "val/dev/transducer_wer" in page["text"]
    assert "val/wer" not in page["text"]
    assert page["colours"][0] != page["colours"][1]
    assert page["first"].count("<script>alert(1)</script>") == 3
    assert all(
        part in page["text"] for part in ("<b>.jsonl", "by speaker", "by duration", "confusions")
    )
    audio, rate = soundfile.read(io.BytesIO(base64.b64decode(page["source"].partition(",")[2])))
    assert len(audio) / rate == pytest.approx(rows[9]["duration"], abs=0.1)
