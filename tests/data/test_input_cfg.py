import re

import pytest

from asrkit.data.index import open_corpus
from asrkit.data.source_files import source_files
from asrkit.errors import UserError
from tests.data.files import row, write_audio, write_rows
from tests.helpers import assert_refused, read_rows, texts

NEMO = "type: nemo, manifest_filepath: a.json"


@pytest.fixture
def cfg(tmp_path):
    write_audio(tmp_path / "a.wav")
    write_rows(tmp_path / "a.json", row(text="a", lang="xx", answer="A"))
    return lambda *lines, name="mix.yaml": write_rows(tmp_path / name, *lines)


def test_groups_and_other_files_pass_on_their_tags_and_keys(cfg, tmp_path):
    inner = cfg(f"- {{{NEMO}, tags: {{lang: en, task: ast}}}}", name="inner.yml")
    mix = cfg(
        "input_cfg:",
        "- {type: group, input_cfg: inner.yml, tags: {task: asr}, text_field: answer}",
        "- {type: nemo, manifest_filepath: [[a.json], [a.json]], shuffle: true}",
    )
    corpus = open_corpus(mix)
    assert texts(corpus) == ["A", "a", "a"]
    assert corpus[0].fields == {"lang": "en", "task": "asr", "text": "a"}
    assert texts(open_corpus(f"{mix}#2")) == ["a", "a"]
    for data in (mix, f"{mix}#1"):
        assert {mix, inner, tmp_path / "a.json"} <= {*source_files(str(data))}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["- {type: txt_pair}"], "entry 1, asrkit does not read the type txt_pair"),
        ([f"- {{{NEMO}, slice_length: 5}}"], "does not apply slice_length"),
        ([f"- {{{NEMO}, weigth: 5}}"], "Did you mean weight"),
        ([f"- {{{NEMO}, weight: 5}}", f"- {{{NEMO}}}"], "others none"),
        ([f"- {{{NEMO}, weight: -1}}"], "weights cannot be"),
        (["- {type: nemo}"], "there is no manifest_filepath"),
        (["- {type: nemo, manifest_filepath: '${oc.env:HOME}'}"], "interpolation"),
        (["- {type: nemo, manifest_filepath: 'http://127.0.0.1:9/m.json'}"], "data.allow_urls"),
        (["- {type: nemo, manifest_filepath: mix.yaml}"], "is not a manifest"),
        (["input_cfg: mix.yaml"], "includes itself"),
        (["input_cfg: &a [{type: group, input_cfg: *a}]"], "aliases expand it"),
        (["model: {}"], "neither NeMo's input_cfg nor"),
        (["- {type: nemo"], "cannot read this YAML.*line 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(cfg, lines, message):
    with pytest.raises(UserError, match=f"mix.yaml: .*{message}"):
        open_corpus(cfg(*lines))


def test_files_that_multiply_each_other_are_refused(cfg):
    cfg(*[f"- {{{NEMO}}}"] * 500, name="0.yaml")
    for n in range(1, 5):
        top = cfg(*[f"- {{type: group, input_cfg: {n - 1}.yaml}}"] * 500, name=f"{n}.yaml")
    with pytest.raises(UserError, match="over 10,000 corpora"):
        open_corpus(top)


def test_weights_are_of_utterances_and_a_run_resumes_only_with_them(cfg, train, speech, tmp_path):
    rows = sorted(read_rows(speech), key=lambda row: row["duration"])
    write_rows(tmp_path / "short.json", *rows[:2])
    write_rows(tmp_path / "long.json", *rows[-8:])

    def run(weight):
        mix = cfg(
            f"- {{type: nemo, manifest_filepath: short.json, weight: {weight}}}",
            "- {type: nemo, manifest_filepath: long.json, weight: 1}",
        )
        return train(f"data.train=[{mix},{speech}]", "data.weights=[1,1]", "trainer.max_steps=1")

    log = run(3).stderr
    (short, few), (long, many), (other, _) = re.findall(r"(\d+)% of an epoch, in (\S+) pass", log)
    assert (int(short) + int(long), int(other)) == (50, 50)
    assert 2 * float(few) / (8 * float(many)) == pytest.approx(3, rel=0.02)
    assert run(3).returncode == 0
    assert_refused(run(2), "data.train have changed")
