import gzip
import json
import resource
import subprocess

import numpy as np
import pytest
import soundfile

from tests.data.files import row, write_audio, write_rows
from tests.helpers import assert_refused, command, read_rows


@pytest.fixture
def faulty(speech, tmp_path):
    """A manifest of 30 good rows and then one of each fault, and what each must be called."""
    good = read_rows(speech)
    for name in "abcdef":
        write_audio(tmp_path / f"{name}.wav", 1.0)
    soundfile.write(tmp_path / "silent.wav", np.full(16000, 0.01), 16000)
    soundfile.write(tmp_path / "long.flac", np.zeros(31 * 8000), 8000)
    write_audio(tmp_path / "cut.flac", 1.0)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:9000])
    soundfile.write(tmp_path / "huge.wav", np.arange(16000) * 1e25, 16000, "FLOAT")
    faults = {
        "cut.flac": row("cut.flac", duration=1),
        "silent": row("silent.wav"),
        "a.wav lasts 1 s": row("a.wav", duration=3),
        "transcript is empty": row("b.wav", " "),
        "is on line 1 too": good[0],
        "more tokens than": row("c.wav", "on " * 40),
        "no audio file": row("gone\x1b[2J.wav"),
        "absurdly large": row("huge.wav"),
        "not valid JSON": "{oops",
        "data.max_duration=30": row("long.flac"),
        "data.min_duration=0.1": row("d.wav", "a", offset=0.5, duration=0.01),
    }
    return write_rows(tmp_path / "m.jsonl", *good, *faults.values()), list(faults)


@pytest.mark.parametrize("workers", [0, 2])
def test_one_pass_reports_every_fault_by_line(cli, faulty, speech, workers):
    manifest, causes = faulty
    result = cli("check", manifest, speech, "--json", f"data.num_workers={workers}")
    bad, clean = map(json.loads, result.stdout.splitlines())
    assert (result.returncode, clean["problems"], bad["utterances"]) == (1, [], 30)
    hours = sum(row["duration"] for row in read_rows(speech)) / 3600
    assert (bad["data"], bad["hours"]) == (str(manifest), pytest.approx(hours))
    for line, (problem, cause) in enumerate(zip(bad["problems"], causes, strict=True), start=31):
        assert list(problem) == ["file", "line", "id", "reason"]
        assert (problem["file"], problem["line"]) == (str(manifest), line)
        assert cause in problem["reason"]


def test_what_it_writes_is_clean_and_trains_with_nothing_left_out(cli, train, faulty, tmp_path):
    manifest, good = faulty[0], tmp_path / "elsewhere=1/good.jsonl"
    good.parent.mkdir()
    output = cli("check", manifest, "--write-good", good).stdout
    assert f"{manifest}:32: the audio is silent" in output
    assert "30 usable utterances, 0.014 h; problems: 11" in output
    assert sum(int(line.split()[4]) for line in output.splitlines() if " s  " in line) == 30
    assert "\x1b" not in output
    assert cli("check", good).returncode == 0
    result = train(f"data.train={good}", "trainer.max_epochs=1", "tokenizer.size=99")
    assert (result.returncode, "warning" in result.stderr) == (0, False), result.stderr
    assert_refused(cli("check", manifest, "--write-good", manifest), "one of the inputs")


def test_with_a_model_it_counts_unknown_characters_and_real_tokens(cli, train, tmp_path):
    train("trainer.max_steps=0", "tokenizer.kind=char", "model.encoder.subsampling=8")
    write_audio(tmp_path / "a.wav", 1.0)
    said = ["on", "žž on Ž", "on ž", "the the the the"]
    manifest = write_rows(tmp_path / "m", *(row(text=t, id=n) for n, t in enumerate(said)))
    assert cli("check", manifest).returncode == 0
    report = json.loads(cli("check", manifest, "--json", "--model", tmp_path / "run").stdout)
    assert (report["utterances"], report["unknown_characters"]) == (1, {"ž": 3, "Ž": 1})
    assert "needs 16 frames, and has 13" in report["problems"][-1]["reason"]


def test_parts_of_one_file_are_no_duplicates_and_an_overrun_is_counted(cli, tmp_path):
    write_audio(tmp_path / "a.wav", 2.0, channels=2)
    parts = [row(offset=0, duration=1), row(offset=1, duration=1.1), row(channel=1)]
    result = cli("check", write_rows(tmp_path / "m", *parts), "--json")
    assert (result.returncode, json.loads(result.stdout)["clamped"]) == (0, 1)


def test_rows_without_ids_are_known_by_their_audio(cli, tmp_path):
    for folder in "AB":
        write_audio(tmp_path / folder / "a.wav")
        write_rows(tmp_path / folder / "m", row())
    assert cli("check", tmp_path / "{A,B}/m", "--write-good", tmp_path / "good").returncode == 0
    assert cli("check", tmp_path / "good").returncode == 0
    assert "duplicate" in cli("check", write_rows(tmp_path / "A/m", row(), row("./a.wav"))).stdout


@pytest.mark.parametrize(
    "fault", ["characters long", "the limit is 10,000", "gzip data expand", "15,000,000"]
)
@pytest.mark.slow
def test_input_past_a_limit_is_refused_in_little_memory(tmp_path, fault):
    write_audio(tmp_path / "a.wav")
    content = {
        "characters long": gzip.compress(b'{"text": "' + b"x" * 2**24) * 500,  # 8 GB when unpacked
        "the limit is 10,000": json.dumps(row(text="a " * 5_000_000)).encode(),
        "15,000,000": gzip.compress(b'path,text\na.wav,"oh\n')
        + gzip.compress(b"a.wav," + "\N{GRINNING FACE}".encode() + b"x" * 14_999_999 + b"\n") * 40,
        "gzip data expand": gzip.compress(b'[{"a": [\n') + gzip.compress(b"0,\n" * 2**20) * 2000,
    }
    (tmp_path / "m").write_bytes(content[fault])
    result = subprocess.run(
        command("check", tmp_path / "m"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode in (1, 2)
    assert f"{tmp_path}/m:" in result.stdout + result.stderr
    assert fault in result.stdout + result.stderr
