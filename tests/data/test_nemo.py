import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus
from asrkit.data.options import ReadOptions
from asrkit.data.readers.nemo import manifest_line, nemo_locator, read_nemo_rows
from asrkit.data.records import Problem, Utterance
from asrkit.data.scan import scan
from asrkit.errors import UserError
from tests.data.files import problems, row, write_audio, write_rows
from tests.helpers import texts

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nemo")
    write_audio(folder / "a.wav", 2.0)
    return folder / "manifest.json"


def test_fields_are_read(manifest):
    rows = row(duration="2.0", speaker=7), "", row(id="second", offset=0.5), row(text="")
    first, second, third = open_corpus(write_rows(manifest, *rows))
    assert (first.id, first.speaker, first.duration) == ("a.wav", "7", 2.0)
    assert (second.id, second.duration, second.origin) == ("second", 1.5, f"{manifest}:3")
    assert (third.text, third.duration) == ("", 2.0)


@pytest.mark.parametrize(
    ("fields", "span", "channels"),
    [
        ({}, slice(None), [0, 1]),
        ({"duration": 1.9}, slice(None), [0, 1]),
        ({"offset": 0, "duration": 1.9}, slice(30400), [0, 1]),
        ({"offset": 0.5, "duration": 1}, slice(8000, 24000), [0, 1]),
        ({"offset": 1.5, "duration": 0.6}, slice(24000, None), [0, 1]),
        ({"offset": 1.5}, slice(24000, None), [0, 1]),
        ({"channel": 1}, slice(None), [1]),
        ({"channel_selector": [0]}, slice(None), [0]),
        ({"channel_selector": "average"}, slice(None), [0, 1]),
    ],
)
def test_a_row_selects_its_samples(tmp_path, fields, span, channels):
    samples = write_audio(tmp_path / "a.wav", 2.0, channels=2)
    [utterance] = open_corpus(write_rows(tmp_path / "m.json", row(**fields)))
    np.testing.assert_array_equal(load_audio(utterance, 16000), samples[span, channels].mean(1))


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")), st.booleans())
def test_text_is_only_composed_and_respaced(manifest, text, escape):
    line = json.dumps(row(text=unicodedata.normalize("NFD", text)), ensure_ascii=escape)
    [read] = texts(open_corpus(write_rows(manifest, line)))
    assert read == " ".join(unicodedata.normalize("NFC", text).split())


@pytest.mark.parametrize(
    "key", ["audio_filepath", "text", "duration", "offset", "channel", "id", "speaker"]
)
@given(value=json_values)
def test_any_value_gives_one_sound_utterance_or_one_problem(manifest, key, value):
    [item] = scan(str(write_rows(manifest, {**row(), key: value})), strict=True)
    assert item.line == 1
    if not isinstance(item, Problem):
        assert 0 <= item.duration < np.inf
        assert isinstance(item.text, str)


def test_one_pass_finds_every_fault(manifest):
    faults = {
        "not valid JSON": '{"audio_filepath": "a.wav", "text": "x"',
        "not a JSON object": "[1]",
        '"text" is missing (the keys are: audio_filepath, said)': {
            "audio_filepath": "a.wav",
            "said": "x",
        },
        '"text" is null': row(text=None),
        "valid Unicode": row(text="\ud800"),
        '"duration" cannot be -1': row(duration=-1),
        "decimals or thousands": row(offset="1,500"),
        "starts at 9 s": row(offset=9),
        "no audio file at": row("b.wav", duration=1),
        "is a URL": row("s3://bucket/a.wav"),
        "cannot decode": row(manifest.name),
    }
    found = problems(write_rows(manifest, *faults.values(), row()))
    for line, (problem, cause) in enumerate(zip(found, faults, strict=True), 1):
        assert problem.line == line
        assert cause in problem.reason
    with pytest.raises(UserError, match=r"manifest.json:1: .*faults follow \(10\)"):
        open_corpus(manifest)


@given(
    text=st.one_of(st.text(), st.integers(), st.none()),
    duration=st.floats(),
    audio=st.sampled_from(["a.wav", "absent.wav", 3, None]),
)
def test_the_fast_path_for_plain_rows_changes_nothing(tmp_path_factory, text, duration, audio):
    folder = tmp_path_factory.getbasetemp() / "plain"
    write_audio(folder / "a.wav")
    plain = {"audio_filepath": audio, "duration": duration, "text": text}
    manifest, options = str(folder / "m.jsonl"), ReadOptions(strict=True)
    short, long = (
        list(read_nemo_rows(manifest, [(1, row)], nemo_locator(manifest, options), options))
        for row in (plain, plain | {"unread": None})
    )
    assert short == long


def test_a_written_row_has_no_password_and_keeps_a_signed_query():
    url, bare = "https://me:secret@host/a?sig=1", "https://host/a?sig=1"
    cut, features = json.dumps({"sources": [{"source": url}]}), json.dumps({"storage_path": url})
    row = Utterance("a", url, "m.jsonl", 1, duration=1.0, cut=cut, features=features)
    line = manifest_line(row).decode()
    assert "secret" not in line
    assert line.count(bare) == 3
