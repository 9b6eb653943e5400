"""One corpus written in every format, by lhotse itself where the format is lhotse's."""

import csv
import gzip
import io
import json
import shlex
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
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
        **write_shards(rows, folder / "shards"),
        **write_lists(rows, parts, folder / "lists"),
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


def write_parquet(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)
    return path


def write_tar(path, members):
    """`members` are bytes, text or JSON objects, by name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as tar:
        for name, content in members.items():
            content = json.dumps(content) if isinstance(content, dict) else content
            content = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return path


def write_shards(rows, folder):
    half = len(rows) // 2
    for shard, own in enumerate([rows[:half], rows[half:]]):
        table, members = [], {}
        for row in own:
            name, file = row["id"], Path(row["audio_filepath"])
            audio = {"bytes": file.read_bytes(), "path": file.name}
            table.append({"id": name, "audio": audio, "sentence": row["text"]})
            members |= {f"{name}{file.suffix}": audio["bytes"], f"{name}.txt": row["text"]}
        write_parquet(folder / f"hf/data/dev-{shard:05}-of-00002.parquet", table, row_group_size=2)
        write_tar(folder / f"wds/{shard}.tar{'.gz' if shard else ''}", members)
    return {
        "parquet": folder / "hf",
        "shard list": write_rows(folder / "data.list", "wds/0.tar", "wds/1.tar.gz"),
    }


def write_lists(rows, parts, folder):
    folder.mkdir()
    wenet = (
        {"key": p["id"], "wav": p["audio_filepath"], "txt": p["text"]}
        | {"start": p["offset"], "end": p["offset"] + p["duration"]}
        for p in parts
    )
    by_id = {
        row["id"]: {"wav": row["audio_filepath"], "length": row["duration"], "words": row["text"]}
        for row in rows
    }
    write_rows(folder / "rest.json", *rows[len(rows) // 2 :])
    input_cfg = [
        "- type: nemo_tarred",
        "  manifest_filepath: ../tarred/sharded_manifests/manifest_0.json",
        "  tarred_audio_filepaths: ../tarred/audio__OP_0..0_CL_.tar",
        "- {type: nemo, manifest_filepath: rest.json}",
    ]
    return {
        "wenet": write_rows(folder / "data.list", *wenet),
        "speechbrain json": write_rows(folder / "dev.json", json.dumps(by_id, indent=2)),
        "input_cfg": write_rows(folder / "input_cfg.yaml", *input_cfg),
    }
