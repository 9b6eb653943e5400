"""Make four tasks of a corpus of spoken English digits, for `experiment=digits_translation`.

    python examples/digit_tasks.py digits/train.jsonl tasks/train.jsonl

The input is a NeMo manifest. Each row comes out four times: in English and in German, with and
without a capital and a full stop.
"""

import json
import sys
from pathlib import Path

ENGLISH = "zero one two three four five six seven eight nine"
GERMAN = "null eins zwei drei vier fünf sechs sieben acht neun"
IN_GERMAN = dict(zip(ENGLISH.split(), GERMAN.split(), strict=True))

source, output = map(Path, sys.argv[1:])
output.parent.mkdir(parents=True, exist_ok=True)
with source.open(encoding="utf-8") as lines, output.open("w", encoding="utf-8") as out:
    for row in map(json.loads, lines):
        row.pop("id", None)  # or four rows would share it
        row["audio_filepath"] = str(source.parent.resolve() / row["audio_filepath"])
        german = " ".join(IN_GERMAN[word] for word in row["text"].split())
        for language, text in (("en", row["text"]), ("de", german)):
            for pnc, written in (("no", text), ("yes", f"{text.capitalize()}.")):
                prompt = {"source_lang": "en", "target_lang": language, "pnc": pnc}
                print(json.dumps(row | prompt | {"text": written}, ensure_ascii=False), file=out)
