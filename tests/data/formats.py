"""One corpus written in every format, by lhotse itself where the format is lhotse's."""

import csv
import gzip
import shlex
import shutil
import tarfile
from pathlib import Path

import numpy as np
import soundfile
from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet

from tests.data.files import write_rows


def write_every_format(rows, folder):
    """`rows` are NeMo's, with absolute paths. Return each format's DATA."""
    folder.mkdir(exist_ok=True)
    rows = [{**row, "id": f"utt{n:03}"} for n, row in enumerate(rows)]
    long_file, starts = join_audio(rows, folder / "long.flac")
    parts = [
        {**row, "audio_filepath": str(long_file), "offset": start}
        for row, start in zip(rows, starts, strict=True)
    ]
    nemo = write_rows(folder / "nemo.jsonl", *({**row, "duration": None} for row in rows))
    (folder / "parts.json.gz").write_bytes(
        gzip.compress(write_rows(folder / "parts.json", *parts).read_bytes())
    )
    return {
        "nemo": nemo,
        "nemo parts": folder / "parts.json.gz",
        **write_tarred(rows, folder / "tarred"),
        **write_lhotse(parts, long_file, folder / "lhotse"),
        **write_kaldi(rows, parts, folder),
        **write_tables(rows, parts, folder / "tables"),
    }


def join_audio(rows, path):
    clips = [soundfile.read(row["audio_filepath"], dtype="int16") for row in rows]
    rate = clips[0][1]
    for row, (samples, _) in zip(rows, clips, strict=True):
        row["duration"] = len(samples) / rate
    soundfile.write(path, np.concatenate([samples for samples, _ in clips]), rate)
    return path, (np.cumsum([0, *(len(samples) for samples, _ in clips)])[:-1] / rate).tolist()


def write_tarred(rows, folder):
    (folder / "sharded_manifests").mkdir(parents=True)
    listed, half = [], len(rows) // 2
    for shard, own in enumerate([rows[:half], rows[half:]]):
        with tarfile.open(folder / f"audio_{shard}.tar", "w", dereference=True) as tar:
            for row in own:
                name = row["audio_filepath"].replace("/", "_")
                tar.add(row["audio_filepath"], name)
                listed.append({**row, "audio_filepath": name, "shard_id": shard})
        write_rows(folder / f"sharded_manifests/manifest_{shard}.json", *listed[-len(own) :])
    old = shutil.copytree(folder, folder.with_name("old"), ignore=lambda *_: ["sharded_manifests"])
    write_rows(old / "tarred_audio_manifest.json", *rows)
    return {
        "tarred folder": folder,
        "tarred manifest": write_rows(folder / "tarred_audio_manifest.json", *listed),
        "tarred braces": folder / "audio_{0..1}.tar",
        "tarred manifests": folder / "sharded_manifests/manifest__OP_0..1_CL_.json",
        "tarred without shard ids": old / "audio_{0,1}.tar",
    }


def write_lhotse(parts, long_file, folder):
    (folder / "shar").mkdir(parents=True)
    recordings = RecordingSet.from_recordings([Recording.from_file(long_file, "long")])
    supervisions = SupervisionSet.from_segments(
        SupervisionSegment(row["id"], "long", row["offset"], row["duration"], text=row["text"])
        for row in parts
    )
    recordings.to_file(folder / "x_recordings_dev.jsonl.gz")
    supervisions.to_file(folder / "x_supervisions_dev.json")
    cuts = CutSet.from_manifests(recordings, supervisions)
    cuts.to_file(folder.with_name("cuts.jsonl.gz"))
    trimmed = cuts.trim_to_supervisions(keep_overlapping=False)
    trimmed.to_shar(folder / "shar", {"recording": "flac"}, shard_size=4)
    return {
        "cuts": folder.with_name("cuts.jsonl.gz"),
        "recordings": folder / "x_recordings_dev.jsonl.gz",
        "supervisions": folder / "x_supervisions_dev.json",
        "lhotse folder": folder,
        "shar": folder / "shar",
    }


def write_kaldi(rows, parts, folder):
    text = [f"{row['id']} {row['text']}" for row in rows]
    segments = [f"{p['id']} long {p['offset']} {p['offset'] + p['duration']}" for p in parts]
    kinds = {
        "kaldi": {"wav.scp": [f"{row['id']} {row['audio_filepath']}" for row in rows]},
        "kaldi segments": {"wav.scp": [f"long {parts[0]['audio_filepath']}"], "segments": segments},
        "kaldi pipes": {
            "wav.scp": [f"{row['id']} cat {shlex.quote(row['audio_filepath'])} |" for row in rows]
        },
    }
    for kind, files in kinds.items():
        (folder / kind).mkdir()
        for name, lines in {**files, "text": text}.items():
            write_rows(folder / kind / name, *lines)
    return {kind: folder / kind for kind in kinds}


def write_tables(rows, parts, folder):
    (folder / "clips").mkdir(parents=True)
    names = [Path(shutil.copy(row["audio_filepath"], folder / "clips")).name for row in rows]
    lines = [f"c\t{name}\t7\t{row['text']}\t2" for name, row in zip(names, rows, strict=True)]
    write_rows(folder / "dev.tsv", "client_id\tpath\tsentence_id\tsentence\tup_votes", *lines)
    rate = soundfile.info(parts[0]["audio_filepath"]).samplerate
    with (folder / "speechbrain.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["ID", "duration", "wav", "start", "stop", "wrd"])
        for p in parts:
            span = round(p["offset"] * rate), round((p["offset"] + p["duration"]) * rate)
            writer.writerow([p["id"], p["duration"], p["audio_filepath"], *span, p["text"]])
    return {"common voice": folder / "dev.tsv", "speechbrain": folder / "speechbrain.csv"}
