"""What training makes of its corpora."""

import shutil

import pytest

from asrkit.training.corpora import short_names
from tests.data.files import write_audio
from tests.helpers import assert_refused, read_rows, write_rows


def test_shared_audio_and_duplicate_ids_are_warned_of(train, speech, tmp_path):
    rows = read_rows(speech)
    (tmp_path / "link").symlink_to(speech.parent)
    linked = rows[0]["audio_filepath"].replace(str(speech.parent), "link")
    halves = [{**rows[1], "offset": start, "duration": 0.5} for start in (0, 0.5)]
    corpus = write_rows(tmp_path / "a", [rows[0], halves[0], *rows[3:], rows[5]])
    val = write_rows(tmp_path / "b", [halves[1], {**rows[0], "audio_filepath": linked}, rows[2]])
    log = train(f"data.train={corpus}", f"data.val={val}").stderr
    assert "1 of b's 3 validation utterances is also in the training set" in log
    assert f"The first is {val}:2" in log
    assert f"{corpus}:30: duplicate id" in log


def test_a_mix_says_its_shares_and_an_overrun_is_counted(train, speech, tmp_path):
    rows = read_rows(speech)
    overrun = {**rows[0], "offset": 0, "duration": rows[0]["duration"] + 0.1}
    small = write_rows(tmp_path / "small", [overrun, rows[1]])
    log = train(
        f"data.train=[{speech},{small}]", "data.weights=[1,3]", "trainer.max_epochs=1"
    ).stderr
    assert "25% of an epoch" in log
    assert "75% of an epoch" in log
    assert "clamped: 1 of 32 utterances" in log


def test_audio_that_is_lost_is_skipped_until_there_is_too_much(train, speech, tmp_path):
    corpus = shutil.copytree(speech.with_name("copy"), tmp_path / "corpus")
    for file in sorted(corpus.glob("dev/*.wav"))[:12]:
        file.write_text("not audio")
    overrides = [f"data.train={corpus / 'dev.jsonl'}", "trainer.max_epochs=1", "data.num_workers=1"]
    assert_refused(train(*overrides), "7 of 30", "data.max_unreadable_share=0.2")
    result = train(*overrides, "data.max_unreadable_share=0.5", "data.batch_duration=1")
    assert result.returncode == 0, result.stderr
    assert "skipped (the log names them): 12 of 30" in result.stderr
    log = (tmp_path / "run/train.log").read_text()
    assert all(file.name in log for file in sorted(corpus.glob("dev/*.wav"))[:12])


def test_augmentation_does_not_depend_on_the_workers(train, tmp_path):
    write_audio(tmp_path / "sounds/a.wav", 0.2)
    sets = [f"data.augment.{key}={tmp_path / 'sounds'}" for key in ("noise", "reverb")]
    runs = {"plain": [], "here": sets, "workers": [*sets, "data.num_workers=2"]}
    for name, overrides in runs.items():
        train(*overrides, f"run_dir={tmp_path / name}")
    plain, here, workers = ((tmp_path / name / "last.safetensors").read_bytes() for name in runs)
    assert plain != here == workers


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("data.weights=[1,2]", "needs 1 numbers"),
        ("data.temperature=2", "no effect"),
        ("data.max_duration=3600", "up to 300"),
        ("data.augment.speeds=[]", "from 0.5 to 2"),
        ("data.augment.noise_snr_db=[0,5]", "no effect without data.augment.noise"),
        ("data.augment.reverb=absent", "absent"),
    ],
)
def test_bad_keys(train, override, phrase):
    assert_refused(train(override), phrase)


def test_a_pattern_is_named_for_what_comes_before_its_star():
    paths = ["s3://b/data/validation-*.parquet", "/c/test.clean/*.parquet", "/c/dev.jsonl"]
    assert short_names(paths) == ["validation", "test", "dev"]
