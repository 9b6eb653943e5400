"""`features=precomputed`, on filterbanks that lhotse stored and whose audio is out of reach."""

import json
import shutil

import numpy as np
import pytest
import pytorch_lightning
import torch
import yaml
from lhotse import (
    CutSet,
    Fbank,
    FbankConfig,
    MonoCut,
    NumpyFilesWriter,
    Recording,
    SupervisionSegment,
)
from lhotse.features import Features

import asrkit
from asrkit.config.run import run_config
from asrkit.errors import UserError
from asrkit.inference.stored_features import overlapping_spans, without_overlaps
from asrkit.inference.transcript import Transcript, Word
from asrkit.nn import Padded, PrecomputedFeatures
from tests.helpers import MICRO, MICRO_TRANSDUCER, assert_refused, read_rows, write_rows

SMALL = [x for x in (*MICRO, *MICRO_TRANSDUCER) if "mels" not in x] + ["features=precomputed"]
PLACES = ["data.train=a", "data.val=b", "run_dir=c"]


@pytest.fixture(scope="module")
def fbank(speech, tmp_path_factory):
    folder, cuts = tmp_path_factory.mktemp("fbank"), []
    for number, row in enumerate(read_rows(speech)[:12]):
        cut = Recording.from_file(row["audio_filepath"], f"r{number}").to_cut()
        cut = cut.truncate(offset=row.get("offset", 0), duration=row["duration"]).with_id(
            f"c{number}"
        )
        cut.supervisions = [
            SupervisionSegment(f"u{number}", f"r{number}", 0, cut.duration, text=row["text"])
        ]
        cuts.append(cut)
    extractor = Fbank(FbankConfig(num_mel_bins=16))
    stored = CutSet(cuts).compute_and_store_features(
        extractor, folder / "feats", progress_bar=False
    )
    stored.drop_recordings().to_file(folder / "cuts.jsonl")
    return folder / "cuts.jsonl"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """One untrimmed cut of 60 s, 768 wide at 20 ms, with ten supervisions."""
    folder = tmp_path_factory.mktemp("wide")
    with NumpyFilesWriter(folder) as writer:
        key = writer.write("all", np.random.default_rng(0).normal(3, 2, (3000, 768)).astype("f"))
    features = Features("ssl", 3000, 768, 0.02, 16000, 0, 60, writer.name, str(folder), key)
    parts = [SupervisionSegment(f"u{n}", "r", 6 * n, 2, text="one two") for n in range(10)]
    CutSet([MonoCut("all", 0, 60, 0, parts, features)]).to_file(folder / "cuts.jsonl")
    return folder / "cuts.jsonl"


def keys(data, folder, *more):
    places = [f"data.train={data}", f"data.val={data}", f"run_dir={folder}"]
    return [*SMALL, *places, "trainer.max_steps=4", "data.augment.join_share=0.5", *more]


@pytest.fixture(scope="module")
def model(fbank, tmp_path_factory):
    return asrkit.train(keys(fbank, tmp_path_factory.mktemp("run"))).best_model


def test_a_wide_model_takes_its_format_from_the_data_and_resumes_exactly(wide, cli, tmp_path):
    class Interrupt(pytorch_lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                raise InterruptedError

    more = "model.features.normalize=fixed", "checkpoint.every_n_steps=2", "ema.decay=0.9"
    asrkit.train(keys(wide, tmp_path / "whole", *more))
    with pytest.raises(InterruptedError):
        asrkit.train(keys(wide, tmp_path / "cut", *more), callbacks=[Interrupt()])
    result = cli("train", *keys(wide, tmp_path / "cut", *more))
    assert "Resuming from step 2." in result.stderr
    assert "keeps its own" not in result.stderr
    whole, cut = (tmp_path / name / "last.safetensors" for name in ("whole", "cut"))
    assert whole.read_bytes() == cut.read_bytes()

    config = yaml.safe_load((tmp_path / "cut/config.yaml").read_text())["model"]
    assert config["features"].items() >= {"width": 768, "frame_shift": 0.02, "kind": "ssl"}.items()
    loaded = asrkit.load(shutil.copy(whole, tmp_path)).model
    assert (loaded.features.output_dim, loaded.frame_seconds) == (80, pytest.approx(0.04))
    assert loaded.features.mean.mean() == pytest.approx(3, abs=0.05)
    assert loaded.features.deviation.mean() == pytest.approx(2, abs=0.05)


def test_every_command_takes_such_a_model(model, fbank, cli, tmp_path):
    def succeeds(*arguments):
        result = cli(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    report = tmp_path / "report.html"
    rows = tmp_path / "rows.jsonl"
    scored = json.loads(
        succeeds("evaluate", model, fbank, "--json", "--report", report, "-o", rows)
    )
    assert succeeds("transcribe", model, rows, "--format", "manifest") == rows.read_text()
    assert scored["utterances"] == 12
    assert "<audio" not in report.read_text()
    for row, cut in zip(
        succeeds("align", model, fbank).splitlines(), read_rows(fbank), strict=True
    ):
        words = json.loads(row)["words"]
        assert [word["word"] for word in words] == cut["supervisions"][0]["text"].split()
        assert 0 < words[-1]["end"] <= cut["duration"] + 0.01
    for choice in (["--model", model], ["features=precomputed"]):
        checked = json.loads(succeeds("check", fbank, "--json", "data.num_workers=0", *choice))
        assert (checked["utterances"], checked["problems"]) == (12, [])
    places = f"data.train={fbank}", f"data.val={fbank}", f"run_dir={tmp_path / 'tuned'}"
    short = "trainer.max_steps=1", "data.num_workers=0", "loss.backend=torch"
    succeeds("finetune", model, *places, *short, "features=precomputed")
    succeeds(
        "average", model, tmp_path / "tuned/last.safetensors", "-o", tmp_path / "m.safetensors"
    )
    lines = succeeds("transcribe", tmp_path / "m.safetensors", fbank, "decoding.window=1")
    assert len(lines.splitlines()) == 12
    succeeds("lm", model, fbank, "-o", tmp_path / "lm.arpa")


def test_python_builds_and_transcribes(model, fbank):
    module, data = asrkit.build([*SMALL, f"data.train={fbank}"])
    batch = next(iter(data.train_dataloader()))
    assert batch.audio.values.shape[2] == 16
    assert module.objective(batch, 1).total.isfinite()

    recognizer = asrkit.load(model)
    from_cuts = recognizer.transcribe(fbank)
    from_arrays = recognizer.transcribe(cut.load_features() for cut in CutSet.from_file(fbank))
    assert [x.text for x in from_cuts] == [x.text for x in from_arrays]
    assert recognizer.transcribe(np.zeros((0, 16), "f"))[0].text == ""


def test_audio_is_refused(model, speech, cli, tmp_path):
    file = read_rows(speech)[0]["audio_filepath"]
    for arguments in (
        ["transcribe", model, file],
        ["evaluate", model, speech],
        ["align", model, speech],
        ["check", speech, "--model", model],
        ["train", *keys(speech, tmp_path / "run")],
        ["export", model, tmp_path / "model.nemo"],
        ["transcribe", model, file, "decoding.stream=true"],
        ["transcribe", model, file, "trainer.precision=int8"],
    ):
        assert_refused(cli(*arguments), "takes stored features")
    recognizer = asrkit.load(model)
    for options in ({}, {"sample_rate": 16000}):
        with pytest.raises(UserError, match=r"takes stored features \(16 wide"):
            recognizer.transcribe(np.zeros(16000, "f"), **options)


def test_other_features_are_refused_by_name(model, fbank, wide, cli, tmp_path):
    rows = read_rows(fbank)
    rows[3]["features"]["frame_shift"] = 0.02
    rows[3]["features"]["num_frames"] //= 2
    mixed = write_rows(tmp_path / "mixed.jsonl", rows)
    assert_refused(cli("evaluate", model, wide), "768 wide, a frame every 20 ms", "16 wide")
    assert_refused(cli("train", *keys(mixed, tmp_path / "run")), "mixed.jsonl:4", "20 ms")
    result = cli("check", mixed, "features=precomputed", "--json", "data.num_workers=0")
    assert [problem["line"] for problem in json.loads(result.stdout)["problems"]] == [4]


def test_keys_for_audio_are_dropped_from_a_recipe_and_refused_from_the_user(
    model, fbank, cli, tmp_path
):
    config = run_config("train", ["experiment=digits", "features=precomputed", *PLACES])
    assert "mels" not in config["model"]["features"]
    augment = config["data"]["augment"]
    assert (augment["speeds"], augment["gain_db"], augment["join_share"]) == ([1], [0, 0], 0.3)
    for key in ("data.augment.speeds=[0.9]", "data.channels=0", "model.features.mels=40"):
        result = cli("train", "experiment=demo", *keys(fbank, tmp_path / "run", key))
        assert_refused(result, f"{key.partition('=')[0]} has no effect")
    assert_refused(cli("evaluate", model, fbank, "data.channels=0"), "no effect")


def test_an_audio_model_cannot_be_given_stored_features(train, fbank, cli, tmp_path):
    assert train("trainer.max_steps=0", "trainer.limit_val_batches=0").returncode == 0
    places = f"data.train={fbank}", f"data.val={fbank}", f"run_dir={tmp_path / 'tuned'}"
    for arguments in (
        ["finetune", tmp_path / "run", *places],
        ["evaluate", tmp_path / "run", fbank],
    ):
        assert_refused(cli(*arguments, "features=precomputed"), "this one takes audio")


@pytest.mark.parametrize("normalize", [True, "fixed", False])
def test_an_utterance_does_not_depend_on_its_batch(normalize):
    front = PrecomputedFeatures(width=200, frame_shift=0.02, normalize=normalize)
    short, long = torch.randn(7, 200) + 1, torch.randn(20, 200)
    if normalize == "fixed":
        front.estimate_statistics([short, long])
    together, alone = (front(Padded.stack(x)).values[0] for x in ([short, long], [short]))
    torch.testing.assert_close(together[:7], alone)
    assert not together[7:].any()


@pytest.mark.parametrize("space", [" ", ""])
def test_overlapping_chunks_give_each_word_once(space):
    spoken = [Word(chr(0x4E00 + n), 0.37 * n, 0.37 * n + 0.1, 1) for n in range(80)]
    chunks = []
    for number, (start, end) in enumerate(overlapping_spans(30, 4)):
        late = 0.08 * (number % 2)  # neighbours disagree on the times
        words = [x.later_by(late - start) for x in spoken if start <= x.start < end]
        chunk = Transcript("", space.join(x.word for x in words), words)
        chunks.append((start, chunk))
    joined = Transcript.join("", without_overlaps(chunks, 4))
    assert joined.text == space.join(x.word for x in spoken)
    assert [x.start for x in joined.words] == pytest.approx([x.start for x in spoken], abs=0.09)
