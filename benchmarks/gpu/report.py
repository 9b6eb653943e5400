"""The tables. The most telling come last, where a cut log keeps them."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from benchmarks.gpu.timing import Result
from benchmarks.measure import table

TARGET = "The target is a step at least 2x as fast as Transformers' best, in half its memory."
AIMS = {("17x512", "50 x 16 s"): 20_000, ("24x1024", "50 x 16 s"): 6_000}  # audio s/s on an H100
PEERS = ("transformers", "nemo")
PLACE = ["size", "batch", "head", "optim"]


def text(results: list[Result], peak: float) -> str:
    results = sorted(results, key=lambda x: [part or "" for part in x.case])
    finished = [x for x in results if not x.failure]
    training = [x for x in finished if x.case.optimizer]
    decoding = [x for x in finished if not x.case.optimizer]
    parts = [f"Profile of {', '.join(cells(x))}\n\n{x.profile}" for x in finished if x.profile]
    tables = {
        "Paths": [
            ["side", "paths"],
            *map(list, dict.fromkeys((f"{x.case.side}, {x.case.size}", x.paths) for x in finished)),
        ],
        "Training": [
            [*PLACE, "side", "audio s/s", "new shapes", "peak GB", "step GB", "of peak"],
            *([*cells(x), *figures(x), f"{x.flop_rate / peak:.1%}"] for x in training),
        ],
        "Decoding": [
            [*PLACE[:2], "side", "audio s/s", "new shapes", "peak GB", "step GB", "tokens/s"],
            *(
                [*x.case[:2], x.case.side, *figures(x), f"{x.tokens_a_second:.1f}"]
                for x in decoding
            ),
        ],
        "Not finished": [
            [*PLACE, "side", "why"],
            *([*cells(x), x.failure] for x in results if x.failure),
        ],
        f"asrkit's fastest side beside each peer's. {TARGET}": [
            [*PLACE, "peer", "its sides", "faster", "on new shapes", "of its memory", "of the aim"],
            *comparisons(results),
        ],
    }
    parts += [f"{title}\n\n{table(rows)}" for title, rows in tables.items() if rows[1:]]
    return "\n\n".join(parts)


def cells(result: Result) -> list[str]:
    return [part or "decoding" for part in result.case]


def figures(x: Result) -> list[str]:
    speeds = [f"{speed:.0f}" for speed in (x.speed, x.new_speed)]
    return [*speeds, *(f"{size / 1e9:.2f}" for size in (x.peak_bytes, x.step_bytes))]


def comparisons(results: list[Result]) -> Iterator[list[str]]:
    """Each row counts the peer's finished sides, since its best may be among the others."""
    speed = attrgetter("speed")
    own = [x for x in results if x.library == "asrkit" and not x.failure]
    for (*place, optimizer), group in groupby(own, lambda x: x.case[:4]):
        ours = max(group, key=speed)
        aim = AIMS.get(ours.case[:2]) if optimizer else None
        for library in PEERS:
            same = (*place, optimizer and "adamw")  # the peers have no Muon
            tried = [x for x in results if x.library == library and x.case[:4] == same]
            if not (finished := [x for x in tried if not x.failure]):
                continue
            best = max(finished, key=speed)
            yield [
                *cells(ours)[:4],
                best.case.side,
                f"{len(finished)} of {len(tried)}",
                f"{ours.speed / best.speed:.2f}x",
                f"{ours.new_speed / max(x.new_speed for x in finished):.2f}x",
                f"{ours.peak_bytes / best.peak_bytes:.0%}",
                f"{ours.speed / aim:.0%} of {aim}" if aim else "-",
            ]
