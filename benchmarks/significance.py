"""How often `asrkit score` calls two simulated systems different, by the number of speakers.

    python -m benchmarks.significance [--pairs 1000] [--speakers 2 3 4 6 8 20 0]

Equally good systems should be called different in 5% of the pairs. The last rows are the power,
and the rates of two simpler tests. With 0 speakers, none is known and utterances are resampled.
It takes about seven minutes.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from asrkit.metrics.analysis import resampled_rates
from asrkit.metrics.significance import LEVEL, paired_bootstrap
from benchmarks.measure import table

Sample = tuple[list[int], list[int], list[int]]  # the arguments of `paired_bootstrap`


@dataclass(frozen=True)
class Simulation:
    """Errors are Poisson counts, whose rate varies by speaker and by utterance for both systems."""

    wer: float = 0.1
    utterances: int = 30  # of a typical speaker
    interaction: float = 0.0  # the deviation of the log of each system's own factor for a speaker
    imbalance: float = 0.0  # that of the log of a speaker's number of utterances
    ratio: float = 1.0  # of the second system's WER to the first's

    def sample(self, speakers: int, random: np.random.Generator) -> Sample:
        count, typical = (speakers, self.utterances) if speakers else (8 * self.utterances, 1)
        sizes = np.ceil(typical * random.lognormal(0, self.imbalance * bool(speakers), count))
        speaker = np.repeat(np.arange(count), sizes.astype(int))
        words = random.integers(3, 30, len(speaker))
        shared = random.lognormal(0, 0.4, count)[speaker] * random.gamma(2, 0.5, len(speaker))
        own = random.lognormal(0, self.interaction, (2, count))[:, speaker]
        first, second = random.poisson(self.wer * words * shared * own * [[1], [self.ratio]])
        return (second - first).tolist(), words.tolist(), speaker.tolist()

    def share_called_different(
        self, speakers: int, pairs: int, test: Callable[[Sample], bool] | None = None
    ) -> float:
        random = np.random.default_rng(speakers)
        samples = (self.sample(speakers, random) for _ in range(pairs))
        return sum(map(test or as_in_score, samples)) / pairs


def as_in_score(sample: Sample) -> bool:
    return paired_bootstrap(*sample).is_significant


def by_percentiles(sample: Sample) -> bool:
    extra, words = (np.bincount(sample[2], x).tolist() for x in sample[:2])
    rates = resampled_rates([*zip(extra, words, strict=True)], 1000)
    low, high = np.quantile(rates, [LEVEL / 2, 1 - LEVEL / 2])
    return bool(low > 0 or high < 0)


def over_utterances(sample: Sample) -> bool:
    return as_in_score((*sample[:2], [*range(len(sample[0]))]))


EQUALLY_GOOD = {
    "equal": Simulation(),
    "equal, each suits some speakers": Simulation(interaction=0.3),
    "equal, and speakers of unequal size": Simulation(interaction=0.3, imbalance=0.8),
    "equal, one error a speaker": Simulation(wer=0.002),
}
OTHERS = {
    "20% more errors": (Simulation(ratio=1.2), as_in_score),
    "50% more, each suits some speakers": (Simulation(ratio=1.5, interaction=0.3), as_in_score),
    "equal, by plain percentiles": (Simulation(interaction=0.3), by_percentiles),
    "equal, ignoring speakers": (Simulation(interaction=0.3), over_utterances),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1000)
    parser.add_argument("--speakers", type=int, nargs="+", default=[2, 3, 4, 6, 8, 20, 0])
    options = parser.parse_args()
    cases = {name: (x, as_in_score) for name, x in EQUALLY_GOOD.items()} | OTHERS
    rows = []
    for name, (simulation, test) in cases.items():
        shares = (
            simulation.share_called_different(n, options.pairs, test) for n in options.speakers
        )
        rows.append([name, *(f"{share:.1%}" for share in shares)])
    heads = (f"{n} speakers" if n else "none known" for n in options.speakers)
    print(table([["systems", *heads], *rows]))


if __name__ == "__main__":
    main()
