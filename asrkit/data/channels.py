"""`data.channels`: which channels of a recording make an utterance."""

from typing import Literal

from asrkit.data.audio.loading import count_channels
from asrkit.data.records import Items, Problem, RowError, Utterance
from asrkit.settings import CountOrZero

Channels = Literal["average", "split"] | CountOrZero


def choose_channels(items: Items, channels: Channels, *, strict: bool) -> Items:
    """A row that names one channel keeps it. Of a row that names several, only those are split."""
    for item in items:
        if isinstance(item, Problem) or channels == "average" or len(item.channels or ()) == 1:
            yield item
        elif channels != "split":
            yield item._replace(channels=(channels,))
        else:
            try:
                yield from _split(item)
            except RowError as error:  # without `strict`, loading the audio will report it
                yield item.problem(str(error)) if strict else item


def _split(utterance: Utterance) -> list[Utterance]:
    numbers = utterance.channels or range(count_channels(utterance))
    if len(numbers) == 1:
        return [utterance]
    return [utterance._replace(channels=(number,)) for number in numbers]
