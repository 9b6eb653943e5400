"""Write manifests for a public corpus into DIR. What is not there already is downloaded.

example:
  asrkit prepare librispeech data/libri --parts train-clean-100 dev-clean
"""

import importlib
import logging

from asrkit.cli.console import Parser, user_path
from asrkit.cli.overwriting import refuse_to_overwrite, refuse_to_overwrite_audio
from asrkit.files import atomic_write, make_folder

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    parser = Parser("prepare", __doc__)
    corpora = ["librispeech", "an4"]
    parser.add_argument(
        "corpus", metavar="CORPUS", choices=corpora, type=str.lower, help=" or ".join(corpora)
    )
    parser.add_argument("folder", metavar="DIR", type=user_path)
    parser.add_argument(
        "--from",
        dest="source",
        metavar="FOLDER",
        type=user_path,
        help="the corpus, already unpacked",
    )
    parser.add_argument("--url", help="a mirror: the address of the folder that holds the archives")
    parser.add_argument(
        "--parts",
        nargs="+",
        metavar="PART",
        help="of LibriSpeech, or all (default: those there, or train-clean-100, dev-clean and "
        "test-clean)",
    )
    options = parser.parse_args(arguments)
    if options.source and options.url:
        parser.error("--from downloads nothing, so --url has no effect")
    folder = make_folder(options.folder)
    url = options.url and options.url.rstrip("/")

    from asrkit.data.readers.nemo import manifest_line  # deferred, for a quick --help

    recipe = importlib.import_module(f"asrkit.data.public.{options.corpus}")
    for part, utterances in recipe.prepare(folder, options.source, url, options.parts):
        manifest = folder / f"{part}.jsonl"
        refuse_to_overwrite(manifest, {utterance.file for utterance in utterances} - {""})
        refuse_to_overwrite_audio(manifest, utterances)
        with atomic_write(manifest) as file:
            file.writelines(map(manifest_line, utterances))
        hours = sum(utterance.duration for utterance in utterances) / 3600
        print(f"{manifest}: {len(utterances):,} utterances, {hours:.2f} h", flush=True)
    return 0
