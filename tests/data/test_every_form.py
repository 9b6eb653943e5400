"""Real speech in every form of DATA scores as the plain set does, and trains."""

import json
import shutil

import datasets
import pytest
import soundfile
import soxr
import webdataset
from lhotse import CutSet
from lhotse.kaldi import load_kaldi_data_dir

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus
from tests.data.files import write_rows
from tests.data.formats import write_every_format
from tests.data.media import encode
from tests.data.stores import web_server

RATE, ROWS = 8000, 79
CONTAINERS = {  # by suffix: container, codec, rate and options
    "m4a": ("ipod", "aac", RATE, {}),
    "mov": ("mov", "aac", 44_100, {"video": 2}),
    "webm": ("webm", "libopus", RATE, {}),
    "mkv": ("matroska", "libopus", 48_000, {"video": 2}),
    "flac": ("flac", "flac", RATE, {"piped": True}),
    # At 8 kHz the encoder's default is 8 kbit/s, which costs the model 28 errors.
    "mp3": ("mp3", "libmp3lame", 44_100, {"piped": True}),
}


def by_hugging_face_and_webdataset(rows, folder):
    with webdataset.ShardWriter(str(folder / "%02d.tar"), maxcount=20, verbose=0) as shards:
        clips = []
        for number, row in enumerate(rows):
            content = (folder / row["audio_filepath"]).read_bytes()
            shards.write({"__key__": str(number), "flac": content, "txt": row["text"]})
            clips.append({"audio": {"bytes": content, "path": None}, "sentence": row["text"]})
    table = datasets.Dataset.from_list(clips).cast_column("audio", datasets.Audio(decode=False))
    table.to_parquet(folder / "dev.parquet", batch_size=20)
    return [folder / "*.tar", folder / "dev.parquet"]


def in_containers(plain, folder):
    """Kaldi's segments of each speaker's long recording."""
    for suffix, (container, codec, rate, options) in CONTAINERS.items():
        shutil.copytree(plain, own := folder / suffix, copy_function=shutil.copyfile)
        own.chmod(0o755)
        lines = []
        for name, path in map(str.split, (plain / "wav.scp").read_text().splitlines()):
            samples = soxr.resample(*soundfile.read(plain / path, dtype="float32"), rate)
            (own / f"{name}.{suffix}").write_bytes(
                encode(container, codec, rate, samples, **options)
            )
            lines.append(f"{name} {name}.{suffix}")
        write_rows(own / "wav.scp", *lines)
        yield own


def by_lhotse(plain, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(plain)
        recordings, supervisions, _ = load_kaldi_data_dir(".", RATE)
    cuts = CutSet.from_manifests(recordings.with_path_prefix(plain), supervisions)
    cuts = cuts.trim_to_supervisions(keep_overlapping=False).to_eager()
    forms = {
        "cuts.yaml": cuts,
        "louder.jsonl": cuts.perturb_volume(2),
        "padded.jsonl": CutSet(cut.pad(cut.duration + 0.01) for cut in cuts),
        "mixed.jsonl": CutSet(
            cut.mix(cuts[0].drop_supervisions().truncate(duration=0.3), snr=40) for cut in cuts
        ),
        "memory.yaml": CutSet(cut.move_to_memory() for cut in cuts),
    }
    for name, own in forms.items():
        own.to_file(folder / name)
    return [folder / name for name in forms]


@pytest.fixture(scope="module")
def forms(test_data, tmp_path_factory):
    """The plain set first."""
    plain, folder, rows = test_data / "digits/dev", tmp_path_factory.mktemp("forms"), []
    for utterance in open_corpus(plain):
        soundfile.write(file := folder / f"{utterance.id}.flac", load_audio(utterance, RATE), RATE)
        rows.append({"audio_filepath": str(file), "text": utterance.text})
    found = [plain, *write_every_format(rows, folder / "every").values()]
    found += [*by_hugging_face_and_webdataset(rows, folder), *in_containers(plain, folder)]
    with web_server(folder) as server:
        urls = [f"{server.url}/{name}" for name in ("dev.parquet", "{00..03}.tar", "webm")]
        yield [*map(str, found + by_lhotse(plain, folder)), *urls]


def test_each_scores_within_two_errors(forms, test_data, cli):
    model = test_data / "nemo/fastconformer_hybrid.nemo"
    result = cli("evaluate", model, *forms, "--json", "data.allow_commands=true")
    assert result.returncode == 0, result.stderr
    scores = [*map(json.loads, result.stdout.splitlines())]
    errors = {x["data"]: x["substitutions"] + x["deletions"] + x["insertions"] for x in scores}
    assert [(x["utterances"], x["words"]) for x in scores] == [(ROWS, 300)] * len(forms)
    assert {data: n for data, n in errors.items() if abs(n - errors[forms[0]]) > 2} == {}


@pytest.mark.slow
def test_an_epoch_of_all_together_loses_no_row(forms, train):
    keys = ["heads=ctc", "trainer.max_epochs=1", "data.batch_duration=300", "tokenizer.size=30"]
    result = train(f"data.train=[{','.join(forms)}]", "data.allow_commands=true", *keys)
    assert result.returncode == 0, result.stderr
    assert f"kept in {ROWS * len(forms):,} utterances" in result.stderr
    assert "Skipped" not in result.stderr
