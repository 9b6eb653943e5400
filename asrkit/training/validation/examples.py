"""A few references and hypotheses of one validation set, for the log and the loggers."""

from dataclasses import dataclass, field
from itertools import chain, zip_longest

from asrkit.metrics.tasks import NO_PAIR, Pair

EXAMPLES = 8
Example = dict[str, str]  # the reference, then each head's hypothesis


@dataclass
class Examples:
    by_pair: dict[Pair, list[Example]] = field(default_factory=dict)

    def add(self, pair: Pair, example: Example) -> None:
        if len(own := self.by_pair.setdefault(pair, [])) < EXAMPLES:
            own.append(example if pair == NO_PAIR else {"task": f"{pair.task} {pair}", **example})

    def first(self, count: int = EXAMPLES) -> list[Example]:
        """The pairs take turns, so that even two examples show more than one task."""
        pairs = sorted(self.by_pair, key=lambda pair: (pair.translates, pair))
        turns = zip_longest(*(self.by_pair[pair] for pair in pairs))
        return [*filter(None, chain(*turns))][:count]
