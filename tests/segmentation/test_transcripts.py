"""From a .txt, .srt or .vtt file to the words that may have been said."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.data.records import Utterance
from asrkit.errors import UserError
from asrkit.inference.subtitles import subtitles
from asrkit.inference.transcript import Word
from asrkit.segmentation.loose_text import LooseText, plain, read_transcript, transcript_of

TIMES = "00:00:01,000 --> 00:00:02,000"
VTT = "00:01.000 --> 00:02.000"


def recording(folder, text=""):
    return Utterance("a", str(folder / "a.b.wav"), "rows.jsonl", 3, text)


def read(folder, suffix, content, heard="", encoding="utf-8"):
    (folder / f"a.b{suffix}").write_text(content, encoding, newline="")
    return LooseText.of(transcript_of(recording(folder)).text, heard.split()).text


@pytest.mark.parametrize(
    ("written", "heard", "text"),
    [
        ("JOHN: Hi.\nDR. WHO (V.O.): Well?", "", "Hi. Well?"),
        ("Speaker 1: Hi. Speaker 2: No. Speaker 1: Oh.", "hi no oh", "Hi. No. Oh."),
        ("Ann: Bob?\nBob: Ann!\nAnn: Bob.\nBob: Yes", "bob ann bob yes", "Bob? Ann! Bob. Yes"),
        ("spk_0: hi there", "hi there", "hi there"),
        ("00:05 Ann: Hi.\n(00:09) Bob: No.", "hi no", "Hi. No."),
        ("\u202bשלום\u202c\u200f", "", "שלום"),
        ("Listen: it works", "listen it works", "Listen: it works"),
        ("It is (long pause) late (laughs).", "it is late", "It is late."),
        ("It is (they say) late.", "it is they say late", "It is (they say) late."),
        ("[00:01:02] So [music] then [sic], ♪ la ♪", "", "So then, la"),
        ("0:05\nso it\n0:08\ngoes at\n9:30", "so it goes at 9:30", "so it goes at 9:30"),
        ("Title\n=====\n* * *\n> A **very** _good_ day", "", "Title A very good day"),
        ("- Hi.\n>> - Oh.\n-5 it is", "", "Hi. Oh. -5 it is"),
        ("R&amp;D &lt; 3 yes&not", "", "R&D < 3 yes&not"),
        ("an exam-\nple, well-\nknown, so\xadft", "example", "an example, well-known, soft"),
        ("« Ça va ? » cafe\u0301", "", "« Ça va ? » café"),
        ("田中：今日は（笑）晴れ\n[音楽]です。", "今 日 は 晴 れ で す", "今日は晴れです。"),
    ],
)
def test_only_what_may_be_speech_is_left(tmp_path, written, heard, text):
    assert read(tmp_path, ".txt", written, heard) == text


SUBTITLES = {
    "markup": (".srt", f"1\n{TIMES}\n{{\\an8}}<i>One two</i>\n<font color=red>three</font> four."),
    "no blank lines": (".srt", f"1\n{TIMES}\nOne two\n2\n{TIMES}\nthree four.\n"),
    "no numbers": (".SRT", f"{TIMES} X1:4\nOne two\n\n\n{TIMES}\n\n{TIMES}\nthree four."),
    "wrong times": (".srt", f"1\n9:0:0.0-->-0:0:1.5\nOne two\n\n7\n{TIMES}\nthree four.\n"),
    "blocks": (
        ".vtt",
        f"WEBVTT - a\nKind: captions\n\nSTYLE\n::cue {{color: red}}\n\nNOTE not\nsaid\n\nintro\n"
        f"{VTT} align:start\n<v Ann Lee>One <ruby>two<rt>2</rt></ruby>\n\n{VTT}\nthree four.",
    ),
    "rolling lines": (
        ".vtt",
        f"WEBVTT\n\n{VTT}\n \nOne<00:00:01.500><c> two</c>\n\n{VTT}\nOne two\n \n\n"
        f"{VTT}\nOne two\nthree<00:00:02.500><c> four.</c>\n\n{VTT}\nthree four.\n \n",
    ),
    "rolling words": (
        ".srt",
        "\n\n".join(
            f"{TIMES}\n{x}" for x in ("One", "One two", "One two three", "One two three four.")
        )
        + f"\n\n{TIMES}\ntwo three four.",
    ),
}


@pytest.mark.parametrize(("suffix", "content"), SUBTITLES.values(), ids=SUBTITLES)
def test_subtitles_give_each_word_once(tmp_path, suffix, content):
    assert read(tmp_path, suffix, content) == "One two three four."
    for encoding in ("utf-8-sig", "utf-16"):
        windows = content.replace("\n", "\r\n")
        assert read(tmp_path, suffix, windows, encoding=encoding) == "One two three four."


@pytest.mark.parametrize("text", ["9:30 - 10:30 is lunch", "step 1 --> 2"])
def test_a_cues_text_may_have_times_and_arrows(tmp_path, text):
    assert read(tmp_path, ".srt", f"1\n{TIMES}\n{text}\n", heard=text) == text


@pytest.mark.parametrize("kind", ["srt", "vtt"])
@given(st.lists(st.text("abé&7", min_size=1, max_size=20), min_size=1, max_size=40, unique=True))
def test_our_own_subtitles_read_back(tmp_path_factory, kind, words):
    path = tmp_path_factory.getbasetemp() / f"own.{kind}"
    path.write_text(subtitles([Word(x, n, n + 0.5, 1) for n, x in enumerate(words)], kind), "utf-8")
    assert read_transcript(str(path)).split() == words


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".txt", b"", r"a\.b\.txt: this transcript has no words"),
        (".txt", b"JOHN: [music] ...\n", "has no words"),
        (".vtt", b"WEBVTT\n", "has no words"),
        (".txt", b"one\ncaf\xe9", r"txt:2: this is not UTF-8"),
        (".srt", b"Only prose.", r"srt:1: a cue's times"),
        (".srt", b"1\n00:00:01,000 -> 00:00:02,000\nOne", r"srt:2: a cue's times"),
        (".srt", f"1\n{TIMES}\nOne\n2\n00:00:03,000 --> 00:".encode(), r"srt:5: a cue's times"),
        (".srt", f"1\n{TIMES}\nOne\n\n2\nTwo".encode(), r"srt:6: a cue's times"),
        (".srt", f"{TIMES}\nOne\n00:00:03,000 - 00:00:04,000".encode(), r"srt:3: a cue's times"),
        (".vtt", b"<html>Not found</html>", r"vtt:1: the word WEBVTT"),
    ],
)
def test_an_empty_or_malformed_file_is_named(tmp_path, suffix, content, message):
    (tmp_path / f"a.b{suffix}").write_bytes(content)
    with pytest.raises(UserError, match=message):
        transcript_of(recording(tmp_path))


def test_a_rows_text_comes_before_the_files_and_a_broken_link_is_no_absence(tmp_path):
    assert transcript_of(recording(tmp_path)) is None
    (tmp_path / "a.b.vtt").symlink_to("gone")
    with pytest.raises(UserError, match="cannot read it"):
        transcript_of(recording(tmp_path))
    assert read(tmp_path, ".txt", "of the file") == "of the file"
    assert transcript_of(recording(tmp_path, "of the row")) == ("rows.jsonl:3", "of the row")


PIECES = [*"aA日 \n-(:)[].«»<>*1", "1:22", "&amp;", "\u0301", "\x85"]


@given(st.lists(st.sampled_from(PIECES), max_size=60).map("".join))
def test_the_words_of_any_text_follow_each_other(content):
    text = LooseText.of(plain(content), ["a", "日"])
    edges = [edge for span in text.spans for edge in span]
    assert edges == sorted(edges)
    assert all(word and word == word.strip() and "\n" not in word for word in text.words)
