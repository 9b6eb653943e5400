"""Train a small model on the synthetic speech that comes with asrkit, score it, and use it.

It takes about a minute on two cores, and prints each command that it runs. Each KEY=VALUE goes to
`asrkit train`.

example:
  asrkit demo my-demo
"""

import json
import logging
import shlex

from asrkit.cli.console import Parser, user_path
from asrkit.cli.main import run
from asrkit.cli.overwriting import refuse_to_overwrite
from asrkit.config.overrides import is_override
from asrkit.data.public.demo import CORPUS, PARTS, unpack

log = logging.getLogger(__name__)

EXAMPLES = 3


def main(arguments: list[str]) -> int:
    parser = Parser("demo", __doc__, "[DIR] [KEY=VALUE...]")
    parser.add_argument(
        "folder", metavar="DIR", nargs="?", default="asrkit-demo", help="default: %(default)s"
    )
    overrides = [argument for argument in arguments if is_override(argument)]
    options = parser.parse_args([argument for argument in arguments if argument not in overrides])
    folder = user_path(options.folder)
    data, run_dir = folder / "demo-data", folder / "run"
    for part in PARTS:
        refuse_to_overwrite(data / f"{part}.jsonl", CORPUS.iterdir())
    log.info("Writing the demo's synthetic speech to %s", data)
    train, dev, test = (unpack(part, data) for part in PARTS)
    rows = [json.loads(line) for line in test.read_text().splitlines()[:EXAMPLES]]

    places = [f"data.train={train}", f"data.val={dev}", f"run_dir={run_dir}"]
    show_and_run("train", "experiment=demo", *places, *overrides)
    failed = show_and_run("evaluate", str(run_dir), str(test))
    audio = [str(data / row["audio_filepath"]) for row in rows]
    failed |= show_and_run("transcribe", str(run_dir), *audio)
    log.info("\nReferences:\n%s", "\n".join(row["text"] for row in rows))
    log.info("\nTo train on your own speech, write manifests like %s.", train)
    return failed


def show_and_run(*arguments: str) -> int:
    log.info("\n$ asrkit %s", shlex.join(arguments))
    return run(list(arguments))
