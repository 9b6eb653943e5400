"""The commands on the manual's pages, and the files that they expect a user to have."""

import csv
import re
import shlex
import shutil

import soundfile

from asrkit.data.audio.loading import load_audio
from asrkit.data.index import open_corpus


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def write_users_files(speech, folder):
    """train, dev and test, each as a manifest and as a table of clips, and call.wav."""
    (folder / "audio").mkdir()
    rows = [["audio", "text"]]
    for number, utterance in enumerate(open_corpus(speech)):
        rows.append([f"audio/{number}.wav", utterance.text])
        soundfile.write(folder / rows[-1][0], load_audio(utterance, 16000), 16000)
    for name in ("train", "dev", "test"):
        shutil.copy(speech, folder / f"{name}.jsonl")
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    shutil.copy(folder / rows[1][0], folder / "call.wav")
