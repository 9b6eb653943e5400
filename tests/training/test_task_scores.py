"""Scores by task, through `evaluate` and validation, of the Canary models that NeMo wrote."""

import json
import logging

import jiwer
import numpy as np
import pytest
import sacrebleu
import soundfile

from asrkit.checkpoint.load import load_bundle
from asrkit.data.dataset import SpeechDataset
from asrkit.data.index import open_corpus
from asrkit.evaluation.scoring import ScoringConfig
from asrkit.text.style import Style
from asrkit.training.validation.scoring import ValidationScoring
from tests.helpers import MICRO, assert_refused, metrics, read_rows, saved_state, write_rows

LOOPS = "lucas-dev-009"  # under en_pnc, the aggregate model's greedy search runs to the limit
QUICK = "data.num_workers=0", "trainer.accelerator=cpu"


class Canary:
    """A stored model, with manifests of the audio on which NeMo's outputs were stored."""

    def __init__(self, test_data, name, clips):
        self.path, self.clips = test_data / f"nemo/{name}.nemo", clips
        self.stored = json.loads(self.path.with_suffix(".json").read_text())
        self.outputs = self.stored["utterances_noise_floor"]

    def rows(self, prompt, names):
        keys = self.stored["prompts"][prompt]["keys"]
        return [
            {"id": f"{x}-{prompt}", "audio_filepath": self.clips[x], **keys}
            | {"text": self.outputs[x][prompt]["ref"]}
            for x in names
        ]

    def sides(self, prompt, names):
        own = [self.outputs[name][prompt] for name in names]
        return [x["greedy"]["text"].strip() for x in own], [x["ref"] for x in own]


@pytest.fixture(scope="module")
def clips(test_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise_floor")
    dataset = SpeechDataset([open_corpus(test_data / "digits/dev")], sample_rate=16000)
    dev = dataset[range(len(dataset))]
    for name, samples in zip(dev.ids, dev.audio.unbind(), strict=True):
        noise = (1e-4 * np.random.RandomState(0).standard_normal(len(samples))).astype("float32")
        soundfile.write(folder / f"{name}.wav", samples.numpy() + noise, 16000, subtype="FLOAT")
    return {name: str(folder / f"{name}.wav") for name in dev.ids}


@pytest.fixture(scope="module")
def canary(test_data, clips):
    return Canary(test_data, "canary2_aggregate", clips)


@pytest.fixture(scope="module")
def names(canary):
    """A few utterances, some of which the model translates wrongly."""
    texts = {x: own["de_pnc"] for x, own in canary.outputs.items() if x != LOOPS}
    wrong = [name for name, x in texts.items() if x["greedy"]["text"].strip() != x["ref"]]
    return [*dict.fromkeys([*wrong[:3], *[*texts][:3]])]


@pytest.fixture
def mixed(canary, names, tmp_path):
    rows = [row for x in ("de_pnc", "en_pnc", "en_nopnc") for row in canary.rows(x, names)]
    return write_rows(tmp_path / "mixed.jsonl", rows)


def evaluated(cli, *arguments):
    result = cli("evaluate", *arguments, *QUICK, "--json")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_evaluate_scores_nemos_texts_by_pair(cli, canary, names, mixed, tmp_path):
    german = write_rows(tmp_path / "german.jsonl", canary.rows("de_pnc", names))
    both, alone = evaluated(cli, canary.path, mixed, german)
    hypotheses, references = canary.sides("de_pnc", names)
    bleu = sacrebleu.corpus_bleu(hypotheses, [references]).score
    chrf = sacrebleu.corpus_chrf(hypotheses, [references]).score
    transcribe, translate = both["tasks"]
    assert 0 < bleu < 100
    for figures in (both, alone, translate):
        assert (figures["bleu"], figures["chrf"]) == (bleu, chrf)
        assert "tok:13a" in figures["bleu_signature"]
    assert alone["wer"] == translate["wer"] == pytest.approx(jiwer.wer(references, hypotheses))
    keys = "task", "source_lang", "target_lang", "utterances"
    assert [translate[key] for key in keys] == ["translate", "en", "de", len(names)]
    assert [transcribe[key] for key in keys] == ["transcribe", "en", "en", 2 * len(names)]
    english = zip(canary.sides("en_pnc", names), canary.sides("en_nopnc", names), strict=True)
    hypotheses, references = (pnc + plain for pnc, plain in english)
    assert both["wer"] == transcribe["wer"] == pytest.approx(jiwer.wer(references, hypotheses))
    assert (both["utterances"], transcribe["bleu"]) == (2 * len(names), None)
    assert (both["faulty"], both["mismatch"]) == (0, None)


def test_the_text_and_the_page_name_prompts_rows_and_faults(cli, canary, names, mixed, tmp_path):
    write_rows(mixed, [*read_rows(mixed), *canary.rows("en_pnc", [LOOPS])])
    result = cli("evaluate", canary.path, mixed, *QUICK, "--report", tmp_path / "errors.html")
    assert result.returncode == 0, result.stderr
    count = len(names)
    assert f"on the {2 * count + 1} that transcribe" in result.stdout
    for text in (result.stdout, (tmp_path / "errors.html").read_text()):
        assert "translate en-de" in text
        assert f"prompt of {count}: source_lang=en target_lang=en pnc=no" in text
        assert f"scored as they are: 1, of {LOOPS}-en_pnc" in text
        assert "normalised" not in text  # the loop has no full stop, which is no mismatch


def test_references_in_another_style_than_the_prompts(cli, canary, names, tmp_path):
    rows = [row | {"text": row["text"].upper()} for row in canary.rows("de_pnc", names)]
    data = write_rows(tmp_path / "loud.jsonl", [*rows, *canary.rows("en_pnc", names)])
    [result] = evaluated(cli, canary.path, data)
    assert result["mismatch"].startswith("in the translations the references are in upper case")
    assert result["bleu"] < 10 < 50 < result["normalized"]["bleu"]


def test_a_bad_prompt_in_the_last_data_is_refused_before_any_is_scored(
    cli, canary, names, mixed, tmp_path
):
    bad = [row | {"target_lang": "xx"} for row in canary.rows("de_pnc", names)]
    result = cli("evaluate", canary.path, mixed, write_rows(tmp_path / "bad.jsonl", bad), *QUICK)
    assert_refused(result, "bad.jsonl:1", "'xx'")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_validation_equals_evaluate(cli, on_ranks, canary, names, mixed, tmp_path, ranks):
    """The set `lone` has one translation, so a rank gets none."""
    rows = [*canary.rows("en_pnc", [*names, LOOPS]), *canary.rows("de_pnc", names[:1])]
    sets = {
        "mixed": mixed,
        "lone": write_rows(tmp_path / "lone.jsonl", rows),
        "german": write_rows(tmp_path / "german.jsonl", canary.rows("de_pnc", names)),
    }
    run, data = tmp_path / "run", f"data.val=[{','.join(map(str, sets.values()))}]"
    keys = f"data.train={mixed}", data, f"run_dir={run}", "data.batch_duration=20"
    result = on_ranks(ranks, "finetune", canary.path, *keys, *QUICK, "trainer.max_steps=0")
    assert result.returncode == 0, result.stderr
    assert "hit the length limit: 1" in result.stderr
    assert "ignores case" not in result.stderr
    [logged] = metrics(run)
    results = evaluated(cli, canary.path, *sets.values(), f"trainer.devices={ranks}")
    for name, found in zip(sets, results, strict=True):
        parts = {f"{name}/{x['source_lang']}-{x['target_lang']}": x for x in found["tasks"]}
        for prefix, figures in (parts | {name: found}).items():
            for key in ("wer", "cer", "bleu", "chrf"):
                value = logged.get(f"val/{prefix}/attention_{key}")
                assert (value and float(value)) == pytest.approx(figures[key])
    tasks = [task for found in results for task in found["tasks"]]
    assert float(logged["val/wer"]) == pytest.approx(pooled(x for x in tasks if x["bleu"] is None))
    assert float(logged["val/wer_all"]) == pytest.approx(pooled(tasks))
    [best] = saved_state(run)["validations"]["ranking"]
    assert best["wer"]["attention"] == pytest.approx(pooled(tasks))


def pooled(tasks):
    rates, words = zip(*((task["wer"], task["words"]) for task in tasks), strict=True)
    return np.average(rates, weights=words)


def test_a_ctc_head_is_scored_only_on_transcripts(cli, canary, names, mixed, tmp_path):
    run, german = tmp_path / "run", write_rows(tmp_path / "de.jsonl", canary.rows("de_pnc", names))
    keys = f"data.train={mixed}", f"data.val=[{mixed},{german}]", f"run_dir={run}"
    steps = "trainer.max_steps=1", "monitor.train_wer_every_n_steps=1", "finetune.add_head=ctc"
    result = cli("finetune", canary.path, *keys, *steps, *QUICK, "finetune.interpolate=[]")
    assert result.returncode == 0, result.stderr
    last = {name: float(x) for name, x in metrics(run)[-1].items() if x}
    assert {"train/wer", "train/translation_wer", "val/de/attention_bleu"} < last.keys()
    assert not {"val/de/ctc_wer", "val/mixed/en-de/ctc_wer", "val/mixed/ctc_bleu"} & last.keys()
    [found] = evaluated(cli, run / "last.safetensors", mixed, "decoding.head=ctc")
    assert (found["utterances"], found["translations_left_out"]) == (2 * len(names), len(names))
    assert found["cer"] == pytest.approx(last["val/mixed/ctc_cer"])


@pytest.mark.parametrize("is_mislabelled", [False, True])
def test_auto_compares_targets_under_the_same_prompt(
    canary, names, tmp_path, caplog, is_mislabelled
):
    rows = [*canary.rows("en_pnc", names), *canary.rows("en_nopnc", canary.outputs)]
    if is_mislabelled:
        rows = [row | {"pnc": "yes"} for row in rows]
    train = open_corpus(write_rows(tmp_path / "train.jsonl", rows))
    sets = {
        x: open_corpus(write_rows(tmp_path / f"{x}.jsonl", canary.rows(x, names)))
        for x in ("en_pnc", "en_nopnc", "de_pnc")
    }
    scoring = ValidationScoring(ScoringConfig("auto", None))
    scoring.match_targets(load_bundle(canary.path).prompter(), train, sets)
    styles = {name: Style.of(row.text for row in corpus) for name, corpus in sets.items()}
    with caplog.at_level(logging.WARNING):
        scoring.choose(Style.of(row.text for row in train), styles, {})
    assert scoring.normalizes_unasked == is_mislabelled == ("In en_pnc" in caplog.text)


@pytest.mark.slow
def test_a_decoder_that_has_not_learnt_is_not_called_blank(cli, mixed, tmp_path):
    keys = f"data.train={mixed}", f"data.val={mixed}", f"run_dir={tmp_path / 'run'}"
    micro = [key for key in MICRO if "tokenizer" not in key]
    steps = "trainer.max_steps=50", "optim.lr=1e-9", "tokenizer.kind=char"
    result = cli("train", "heads=attention", *micro, *keys, *steps)
    assert result.returncode == 0, result.stderr
    assert "may not attend to the audio" in result.stderr
    assert "blank" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["canary2_aggregate", "canary2_unified"])
@pytest.mark.parametrize(("search", "beam"), [("greedy", 1), ("beam4", 4)])
def test_nemos_wer_under_each_prompt(cli, test_data, clips, tmp_path, name, search, beam):
    model, prompts = Canary(test_data, name, clips), ("en_pnc", "en_nopnc", "de_pnc")
    data = [write_rows(tmp_path / f"{x}.jsonl", model.rows(x, model.outputs)) for x in prompts]
    results = evaluated(cli, model.path, *data, f"decoding.beam={beam}")
    expected = [model.stored["wer"][prompt][search] for prompt in prompts]
    assert [round(result["wer"], 4) for result in results] == expected
