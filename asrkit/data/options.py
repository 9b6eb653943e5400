"""The `data` keys that say how DATA is read, which every command has."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from asrkit.data.records import Channels, RowError
from asrkit.limits import SHARD_CACHE_GB
from asrkit.settings import Positive
from asrkit.urls import is_url, redacted, store_of

if TYPE_CHECKING:
    from asrkit.data.storage.cache import ShardCache

READ_KEYS_HELP = """\
  data.channels        average, a channel's number from 0, or split for an utterance a channel
  data.text_field      the key or column of the transcript, if it has no usual name
  data.audio_field     and that of the audio
  data.allow_commands  run the commands that DATA names (false)
  data.allow_urls      fetch the URLs that DATA names, outside its own store (false)
  data.cache_size      of a node's cache of shards, in GB (50); data.cache_dir is its place"""


@dataclass(frozen=True, kw_only=True)
class ReadKeys:
    """`configs/reading.yaml` says what each means. A command's `data` section extends this."""

    allow_commands: bool = False
    allow_urls: bool = False
    channels: Channels = "average"
    text_field: str | None = None
    audio_field: str | None = None
    cache_size: Positive = SHARD_CACHE_GB
    cache_dir: str | None = None

    @property
    def cache(self) -> "ShardCache":
        from asrkit.data.storage.cache import ShardCache  # deferred, for a quick --help

        return ShardCache(self.cache_dir, self.cache_size)

    def read_keys(self) -> dict[str, Any]:
        """As `open_corpus`, `open_input` and `scan` take them."""
        return read_keys(vars(self))


@dataclass(frozen=True, kw_only=True)
class ReadOptions(ReadKeys):
    """What a reader is told."""

    strict: bool  # a missing transcript or audio file is a problem too
    features: bool = False  # the model takes stored features, so rows need those and no audio
    text_only: bool = False  # only transcripts are wanted, so rows need neither
    whole_files: bool = False  # a row's start, end and channel only tell where it was cut from
    long_texts: bool = False  # a row may be a recording of hours, with all its text
    text_files: bool = False  # the transcripts that lie beside audio files will be read

    def check_url(self, url: str, listed_in: str) -> None:
        """Raise `RowError` unless the file `listed_in` may reach `url`, or this path."""
        if is_url(url) and not self.allow_urls and store_of(url) != store_of(listed_in):
            raise RowError(
                f"{redacted(url)} is a URL. If you trust this corpus to reach the network, pass "
                "data.allow_urls=true. Or download it and give its path."
            )


def read_keys(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key.name: section[key.name] for key in fields(ReadKeys)}
