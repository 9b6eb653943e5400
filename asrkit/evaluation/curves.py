"""A run's metrics as small SVG charts."""

import csv
import math
from contextlib import suppress
from pathlib import Path

import numpy as np

from asrkit.evaluation import markup

COLOURS = ("#1764c0", "#c2410c", "#15803d", "#7e22ce", "#596377")
WIDTH, HEIGHT, LEFT, RIGHT, BOTTOM = 480, 220, 48, 30, 22
MAX_POINTS, MAX_TICKS = 400, 6
Curves = dict[str, list[tuple[float, float]]]


def metrics_beside(model: str) -> Path | None:
    """The metrics.csv of the run folder that MODEL is, or lies in."""
    path = Path(model).absolute()
    folder = path if path.is_dir() else path.parent
    if folder != path and folder.name == "top":
        folder = folder.parent
    is_run = all((folder / name).is_file() for name in ("metrics.csv", "config.yaml"))
    return folder / "metrics.csv" if is_run and path.exists() else None


def run_charts(metrics: Path) -> dict[str, str]:
    """The curves of losses and scores of a metrics.csv, as HTML by title."""
    curves: Curves = {}
    with metrics.open(encoding="utf-8", errors="replace", newline="") as file:
        for row in csv.DictReader(file):
            for name, text in row.items():
                with suppress(TypeError, ValueError, KeyError):  # most cells are empty
                    if math.isfinite(value := float(text) * (100 if name.endswith("wer") else 1)):
                        curves.setdefault(name, []).append((float(row["step"]), value))
    losses = {name: x for name, x in curves.items() if name.endswith("loss")}
    # Not val/wer: with one validation set, it would lie on that set's own curve.
    rates = {name: x for name, x in curves.items() if name.endswith("wer") and name != "val/wer"}
    groups = {"Loss by step": losses, "WER in percent by step": by_pair(rates)}
    chrf = {name: x for name, x in curves.items() if name.endswith("_chrf")}
    bleu = {name: x for name, x in curves.items() if name.endswith("_bleu")}
    groups["BLEU and chrF by step"] = by_pair(bleu | chrf)
    return {title: chart(group) for title, group in groups.items() if group}


def by_pair(curves: Curves) -> Curves:
    """Without each val/SET/NAME that has its parts as val/SET/PAIR/NAME."""
    paths = [name.split("/") for name in curves]
    wholes = {"/".join([*path[:2], path[3]]) for path in paths if len(path) == 4}
    return {name: x for name, x in curves.items() if name not in wholes}


def ticks(highest: float) -> list[float]:
    """From 0 to `highest` or just past it, 1, 2 or 5 times a power of ten apart."""
    power = 10.0 ** math.floor(math.log10(highest / MAX_TICKS))
    step = next(x * power for x in (1, 2, 5, 10, 20) if highest / (x * power) <= MAX_TICKS)
    return [n * step for n in range(math.ceil(round(highest / step, 9)) + 1)]


def chart(curves: Curves) -> str:
    points = {name: np.array(own) for name, own in curves.items()}
    last, highest = np.concatenate([*points.values()]).max(axis=0)
    # A shorter axis would have ticks between whole steps.
    steps, levels = ticks(max(last, 4)), ticks(highest if highest > 0 else 1)
    right, top = steps[-1], levels[-1]
    scale = np.array([(WIDTH - LEFT - RIGHT) / right, -(HEIGHT - BOTTOM - 10) / top])
    parts, legend = [], []
    for step in steps:
        x = LEFT + scale[0] * step
        parts += [f'<text x="{x:.1f}" y="{HEIGHT - 6}" text-anchor="middle">{step:,.0f}</text>']
    for level in levels:
        y = HEIGHT - BOTTOM + scale[1] * level
        parts += [
            f'<path d="M{LEFT} {y:.1f}H{WIDTH - RIGHT}" stroke="#e4e8ee"/>',
            f'<text x="{LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{level:,g}</text>',
        ]
    for number, (name, own) in enumerate(points.items()):
        colour = COLOURS[number % len(COLOURS)]
        means = [part.mean(axis=0) for part in np.array_split(own, min(len(own), MAX_POINTS))]
        places = np.array([LEFT, HEIGHT - BOTTOM]) + scale * np.array(means)
        path = "L".join(f"{x:.1f} {y:.1f}" for x, y in places)
        width = 1.5 if len(own) > 1 else 6  # a lone point is a dot
        style = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-linecap="round"'
        parts.append(f'<path d="M{path}h0" {style}/>')
        legend.append(f'<span style="color:{colour}">{markup.text(name)}</span>')
    picture = f'<svg width="{WIDTH}" height="{HEIGHT}" role="img">{"".join(parts)}</svg>'
    return f'{picture}<p class="note" style="max-width:{WIDTH}px">{", ".join(legend)}</p>'
