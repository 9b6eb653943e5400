"""Write DATA as lhotse Shar: a few large tar files, for storage that is slow at small ones.

Each utterance is cut out, downmixed and stored as 16-bit FLAC at its own rate. DIR is then DATA.

example:
  asrkit shard train.jsonl shards/train
"""

import logging
import math
from dataclasses import dataclass

from asrkit.cli.console import Parser, user_path
from asrkit.cli.overwriting import refuse_a_runs_file
from asrkit.config.composition import split_overrides
from asrkit.config.features import PRECOMPUTED, chosen_front_end, refuse_waveform_keys
from asrkit.data.options import READ_KEYS_HELP, ReadKeys
from asrkit.errors import UserError
from asrkit.files import atomic_folder
from asrkit.settings import Count, construct

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataConfig(ReadKeys):
    shard_size: Count


def main(arguments: list[str]) -> int:
    parser = Parser("shard", __doc__, "DATA DIR [KEY=VALUE...]")
    parser.epilog = f"""keys:
  features=precomputed write DATA's stored features, and not its audio
  data.shard_size      utterances in a shard (1000)
{READ_KEYS_HELP}"""
    parser.add_argument("data", metavar="DATA", help="a corpus in any format")
    parser.add_argument("folder", metavar="DIR", type=user_path, help="a new or empty folder")
    rest, config = split_overrides(arguments, "shard")
    options = parser.parse_args(rest)
    refuse_a_runs_file(options.folder)  # shards replace nothing, but a run needs its names

    data = construct(DataConfig, config["data"], "data")
    if features := chosen_front_end(config) == PRECOMPUTED:
        refuse_waveform_keys(config["data"])

    from asrkit.data.index import open_corpus  # deferred, for a quick --help
    from asrkit.data.shar import write_shar

    corpus = open_corpus(options.data, features=features, **data.read_keys())
    written = len(corpus)
    with atomic_folder(options.folder) as staging:
        for problem in write_shar(corpus, staging, data.shard_size):
            log.error("Skipped %s", problem)
            written -= 1
        if not written:
            raise UserError(f"{options.data}: none of its audio could be read. Fix it.")
    shards = math.ceil(written / data.shard_size)
    print(f"{options.folder}: {written:,} utterances in {shards:,} shards")
    return int(written < len(corpus))
