"""Find the rows of two files that are the same utterance."""

import os.path
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest
from pathlib import Path, PureWindowsPath

from asrkit.errors import UserError
from asrkit.evaluation.hypotheses import Row
from asrkit.urls import redacted

QUOTED = 60  # characters of a reference, from the first word that differs
Names = list[Hashable]  # one for each row of a file


def _by_id(row: Row) -> Hashable:
    return row.utterance.id if row.utterance.has_own_id else None


def _by_audio(spell: Callable[[str, Path], str]) -> Callable[[Row], Hashable]:
    def name(row: Row) -> Hashable:
        x = row.utterance
        path = spell(redacted(x.audio), Path(x.file).parent)
        return (path, row.part, round(x.offset, 3), x.channels) if x.audio else None

    return name


# In order of trust. Two systems may have run on different machines, or write paths differently.
NAMINGS = (
    _by_id,
    _by_audio(lambda path, _: os.path.normpath(path)),
    _by_audio(lambda path, folder: os.path.normpath(folder.absolute() / path)),
    _by_audio(lambda path, _: PureWindowsPath(path).name),
)


def pair_rows(first: Sequence[Row], second: Sequence[Row]) -> list[int]:
    """For each row of `first`, its position in `second`. Both must hold the same utterances."""
    namings = [([*map(name, first)], [*map(name, second)]) for name in NAMINGS]
    namings = [x for x in namings if None not in x[0] and None not in x[1]]
    if not namings:
        return _by_position(first, second)
    errors = []
    # The naming that matches the most rows gives the most useful error.
    for ours, theirs in sorted(namings, key=lambda x: -len({*x[0]} & {*x[1]})):
        try:
            return _by_name(first, ours, second, theirs)
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _by_name(first: Sequence[Row], ours: Names, second: Sequence[Row], theirs: Names) -> list[int]:
    # Only where a clip serves several tasks, since one file may spell out a task that is implied.
    shared = {x for names in (ours, theirs) for x, times in Counter(names).items() if times > 1}
    own, other = _places(first, ours, shared), _places(second, theirs, shared)
    for rows, places, lacking, file in ((first, own, other, second), (second, other, own, first)):
        if alone := [rows[n].utterance for name, n in places.items() if name not in lacking]:
            raise UserError(
                f"{alone[0].origin}: {alone[0].id} has no hypothesis in {file[0].utterance.file}, "
                f"which lacks {len(alone):,} of these {len(rows):,} utterances. Systems are "
                'compared on the same ones: add those rows (with an empty "pred_text" where the '
                "system failed), or remove them here."
            )
    partners = [other[name] for name in own]
    _check_partners(first, [second[n] for n in partners], "Give both files the same references.")
    return partners


def _places(rows: Sequence[Row], names: Names, shared: set[Hashable]) -> dict[Hashable, int]:
    places: dict[Hashable, int] = {}
    for number, (row, name) in enumerate(zip(rows, names, strict=True)):
        key = (name, row.task if name in shared else None)
        if (earlier := places.setdefault(key, number)) != number:
            raise UserError(
                f"{row.utterance.origin}: {row.utterance.id} is also on line "
                f"{rows[earlier].utterance.line}, so its row in the other file is unknown. Remove "
                'one, or give each row its own "id".'
            )
    return places


def _by_position(first: Sequence[Row], second: Sequence[Row]) -> list[int]:
    remedy = (
        'Rows are paired by position unless all in both files have an "id" or an '
        '"audio_filepath". Add one, or give both files the same rows in the same order.'
    )
    if len(first) != len(second):
        sizes = (f"{x[0].utterance.file} has {len(x):,} rows" for x in (first, second))
        raise UserError(f"{', and '.join(sizes)}. {remedy}")
    _check_partners(first, second, remedy)
    return [*range(len(first))]


def _check_partners(first: Sequence[Row], second: Sequence[Row], remedy: str) -> None:
    for row, partner in zip(first, second, strict=True):
        ours, theirs = row.utterance, partner.utterance
        if ours.text != theirs.text:
            words = [x.text.split() for x in (theirs, ours)]
            same = next(n for n, (a, b) in enumerate(zip_longest(*words)) if a != b)
            here, there = ("... " * bool(same) + " ".join(x[same:])[:QUOTED] for x in words)
            raise UserError(
                f'{theirs.origin}: the reference is "{here}", but "{there}" in {ours.origin}. '
                f"{remedy}"
            )
        if row.pair.translates != partner.pair.translates:
            raise UserError(
                f"{theirs.origin}: the task is to {partner.pair.task}, but to {row.pair.task} in "
                f"{ours.origin}. Give both rows the same source_lang and target_lang."
            )
