"""Write DATA as lhotse Shar: a few large tar files, for storage that is slow at small ones.

Each utterance is cut out, downmixed and stored as 16-bit FLAC at its own rate. DIR is then DATA.

example:
  asrkit shard train.jsonl shards/train
"""

import logging
import math

from asrkit.cli.console import Parser, user_path
from asrkit.cli.overwriting import refuse_a_runs_file
from asrkit.config.composition import split_overrides
from asrkit.data.records import Channels
from asrkit.errors import UserError
from asrkit.files import atomic_folder
from asrkit.settings import Count, construct

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    parser = Parser("shard", __doc__, "DATA DIR [KEY=VALUE...]")
    parser.epilog = """keys:
  data.shard_size      utterances in a shard (1000)
  data.channels        average, a channel's number from 0, or split
  data.allow_commands  run the commands that DATA names (false)"""
    parser.add_argument("data", metavar="DATA", help="a corpus in any format")
    parser.add_argument("folder", metavar="DIR", type=user_path, help="a new or empty folder")
    rest, config = split_overrides(arguments, "shard")
    options = parser.parse_args(rest)
    refuse_a_runs_file(options.folder)  # shards replace nothing, but a run needs its names

    def shard(shard_size: Count, allow_commands: bool, channels: Channels) -> int:
        from asrkit.data.index import open_corpus  # deferred, for a quick --help
        from asrkit.data.shar import write_shar

        corpus = open_corpus(options.data, allow_commands=allow_commands, channels=channels)
        written = len(corpus)
        with atomic_folder(options.folder) as staging:
            for problem in write_shar(corpus, staging, shard_size):
                log.error("Skipped %s", problem)
                written -= 1
            if not written:
                raise UserError(f"{options.data}: none of its audio could be read. Fix it.")
        shards = math.ceil(written / shard_size)
        print(f"{options.folder}: {written:,} utterances in {shards:,} shards")
        return int(written < len(corpus))

    return construct(shard, config["data"], "data")
