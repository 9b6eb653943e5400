"""`data.channels`: which channels of a recording make an utterance."""

from asrkit.data.audio.loading import count_channels
from asrkit.data.records import Channels, Items, Problem, RowError, Utterance


def choose_channels(items: Items, channels: Channels, *, strict: bool) -> Items:
    """A row that names channels of its own has only those to choose from."""
    for item in items:
        if channels == "average" or isinstance(item, Problem):
            yield item
        elif channels == "split":
            try:
                yield from _split(item)
            except RowError as error:  # without `strict`, loading the audio will report it
                yield item.problem(str(error)) if strict else item
        elif item.channels is None or channels in item.channels:
            yield item._replace(channels=(channels,))
        else:
            named = " and ".join(map(str, item.channels))
            yield item.problem(
                f"the row is of channel {named}, and data.channels={channels}. Leave that key out."
            )


def _split(utterance: Utterance) -> list[Utterance]:
    numbers = utterance.channels or range(count_channels(utterance))
    if len(numbers) == 1:
        return [utterance]
    return [utterance._replace(channels=(number,), is_split=True) for number in numbers]
