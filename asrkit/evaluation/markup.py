"""The parts of a report's page. `report.js` searches and sorts its lists."""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import islice
from pathlib import Path

from asrkit.logs import printable

MAX_LISTED = 20_000  # items of one list, all of which are searched
ROWS_AT_FIRST = 15


def text(users_text: str) -> str:
    return escape(printable(users_text))


def note(words: str) -> str:
    return f'<p class="note">{text(words)}</p>'


def page(title: str, parts: Iterable[str]) -> str:
    """The policy lets the page run its own script alone, and fetch nothing."""
    style, script = (
        Path(__file__).with_name(name).read_text("utf-8") for name in ("report.css", "report.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; style-src 'unsafe-inline'; media-src data:"
    policy += f"; script-src 'sha256-{digest}'"
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{text(title)}</title><style>{style}</style><h1>{text(title)}</h1>",
            '<nav><input type="search" aria-label="Search" '
            'placeholder="Search words, ids and speakers"><span></span></nav>',
            *parts,
            f"<script>{script}</script></html>",
        ]
    )


def columns(parts: dict[str, str]) -> str:
    cells = "".join(f"<div><h3>{title}</h3>{part}</div>" for title, part in parts.items())
    return f'<div class="columns">{cells}</div>'


def table(head: Iterable[str], rows: Sequence[Iterable[str]], at_first: int | None = None) -> str:
    """With several rows, each heading is a button that sorts them."""
    heading = "<th><button>{}</button></th>" if len(rows) > 1 else "<th>{}</th>"
    heads = "".join(heading.format(text(name)) for name in head)
    lines = (f"<tr>{''.join(f'<td>{text(cell)}</td>' for cell in row)}</tr>" for row in rows)
    body = "".join(_hidden_after(at_first, lines))
    return f"<table><thead><tr>{heads}</tr></thead><tbody>{body}</tbody></table>"


def long_table(head: Iterable[str], rows: Sequence[Iterable[str]]) -> str:
    """One that the search filters, and that shows a few rows at a time."""
    return _list(table(head, rows[:MAX_LISTED], ROWS_AT_FIRST), len(rows), ROWS_AT_FIRST)


def article(
    about: Iterable[str | None], lines: Mapping[str, str], keys: Iterable[float], player: str = ""
) -> str:
    """`lines` are HTML by label. `keys` has its place in each order of its list, lowest first."""
    places = " ".join(f"{key:.10g}" for key in keys)
    body = "".join(
        f'<p dir="auto" data-label="{label}" data-keys="{places}">{line}</p>'
        for label, line in lines.items()
    )
    return f"<article><div>{note(', '.join(filter(None, about)))}{body}</div>{player}</article>"


def articles(items: Iterable[str], count: int, orders: Iterable[str], at_first: int) -> str:
    """`items` come in the first of the `orders`."""
    options = "".join(f"<option>{order}</option>" for order in orders)
    menu = f'<label class="note">Sort by <select autocomplete="off">{options}</select></label>'
    body = "\n".join(_hidden_after(at_first, islice(items, MAX_LISTED)))
    return _list(f'{menu}<div class="articles">{body}</div>', count, at_first)


def _list(content: str, count: int, at_first: int) -> str:
    if count > MAX_LISTED:
        cut = f"The page holds only the first {MAX_LISTED:,} of {count:,}, and searches only those."
        content = note(cut) + content
    status = f"{min(at_first, count):,} of {min(count, MAX_LISTED):,}" if count > at_first else ""
    foot = f'<p class="note"><output>{status}</output> <button hidden>Show more</button></p>'
    return f'<div class="list" data-size="{at_first}">{content}{foot}</div>'


def _hidden_after(count: int | None, elements: Iterable[str]) -> Iterable[str]:
    """Hidden elements cost no layout, so a long page opens quickly."""
    for number, element in enumerate(elements):
        yield element if count is None or number < count else element.replace(">", " hidden>", 1)
