"""Read and score a file of references and hypotheses, from any system."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.data.corpus import Corpus
from asrkit.data.options import ReadOptions
from asrkit.data.readers import fields
from asrkit.data.readers.json_rows import Json, read_json_rows
from asrkit.data.readers.lines import parse_rows
from asrkit.data.readers.nemo import OWN_KEY, lower_keys, read_rows
from asrkit.data.records import Problem, RowError, Skipped, Utterance
from asrkit.errors import UserError
from asrkit.evaluation.result import Result, Scored, normalize
from asrkit.metrics.analysis import Comparison
from asrkit.metrics.error_counts import comparable
from asrkit.metrics.tasks import NO_PAIR, Pair
from asrkit.text.normalization import Normalizer
from asrkit.text.prompts.fields import LANGUAGES, prompt_fields
from asrkit.urls import is_url

MAX_HYPOTHESIS_LENGTH = 10 * fields.MAX_TRANSCRIPT_LENGTH  # a decoder may loop
_AS_EVALUATE_READS = ReadOptions(strict=True, text_only=True)


class Row(NamedTuple):
    utterance: Utterance  # whose `audio` is as written, and may be empty
    hypothesis: str
    part: str  # of a tar or a Parquet file, if the audio lies in one
    fault: str | None
    local_audio: str  # what the report may play: a file on disk, and never a command or a URL

    @property
    def pair(self) -> Pair:
        if (self.utterance.fields or {}).get("prompted") is False:
            return NO_PAIR
        given = prompt_fields(self.utterance.fields)
        languages = [given[name] for name in LANGUAGES if name in given]
        return Pair(languages[0], languages[-1]) if languages else NO_PAIR

    @property
    def task(self) -> tuple[tuple[str, str], ...]:
        """What tells apart the rows of a clip that serves several tasks."""
        return tuple(sorted(prompt_fields(self.utterance.fields).items()))


class Hypotheses(NamedTuple):
    path: str
    rows: list[Row]
    marks: list[str]  # of the rows that are left out


@dataclass(frozen=True)
class FileResult(Result):
    warnings: list[str]  # why the figures may mislead

    def summary(self) -> dict[str, Any]:
        # Scripts that read `evaluate`'s lines find their keys, though a file names no model.
        unknown = dict.fromkeys(["model", "step", "interpolation", "base_model", "head"])
        return {"data": self.corpus.path, **unknown, **super().summary()}

    def notes(self) -> list[str]:
        return [*self.warnings, *super().notes()]


def read_hypotheses(path: str) -> Hypotheses:
    rows, marks = [], []

    def parse(line: int, row: Json) -> Iterator[Row | Problem]:
        keys = lower_keys(row)
        if Skipped.is_marked(row):
            marks.append(str(keys[Skipped.KEY]))
        else:
            hypothesis = _hypothesis(keys)
            row = row | {"audio_filepath": keys.get("audio_filepath") or ""}
            [item] = read_rows(path, [(line, row)], lambda x, _: (x, None), _AS_EVALUATE_READS)
            yield item if isinstance(item, Problem) else _row(item, hypothesis, keys)

    for item in parse_rows(path, read_json_rows(path), parse):
        if isinstance(item, Problem):
            raise UserError(str(item))
        rows.append(item)
    if not rows:
        raise UserError(f'{path}: there is no row to score. Give rows with "text" and "pred_text".')
    _refuse_pseudo_labels(rows)
    return Hypotheses(path, rows, marks)


def _hypothesis(row: Json) -> str:
    if "pred_text" not in row:
        raise RowError(
            '"pred_text" is missing. Give each row its hypothesis under that key, and its '
            'reference under "text", as `asrkit evaluate -o` does.'
        )
    if (text := row["pred_text"]) is None:
        raise RowError('"pred_text" is null. If the system wrote nothing, give it as "".')
    text = fields.string(str(text) if type(text) is int else text, "pred_text")
    if len(text) > MAX_HYPOTHESIS_LENGTH:
        raise RowError(
            f"the hypothesis has {len(text):,} characters, and the limit is "
            f"{MAX_HYPOTHESIS_LENGTH:,}. Cut the recording into utterances."
        )
    return text


def _row(utterance: Utterance, hypothesis: str, keys: Json) -> Row:
    own = keys.get(OWN_KEY, {})
    others = lower_keys(utterance.fields or {})
    utterance = utterance._replace(id=utterance.id or f"line {utterance.line}", fields=others)
    fault = keys["fault"] if isinstance(keys.get("fault"), str) else None
    part = str(own.get("member") or own.get("cell") or "")
    is_local = utterance.audio and not (own or is_url(utterance.audio) or is_url(utterance.file))
    audio = str(Path(utterance.file).parent / utterance.audio) if is_local else ""
    return Row(utterance, hypothesis, part, fault, audio)


def _without_errors(rows: list[Row]) -> list[Row]:
    return [x for x in rows if not (x.utterance.fields or {}).keys() & {"errors", "wer"}]


def _refuse_pseudo_labels(rows: list[Row]) -> None:
    """For audio with no reference, asrkit writes a confidence, no errors, and one text twice."""
    uncounted = _without_errors(rows)
    if uncounted and all(
        "confidence" in (x.utterance.fields or {}) and x.utterance.text == comparable(x.hypothesis)
        for x in uncounted
    ):
        raise UserError(
            f"{uncounted[0].utterance.origin}: {len(uncounted):,} of the {len(rows):,} rows are "
            'pseudo-labels, whose "text" is only the prediction, so they would score as perfect. '
            "Give them references, or score another model against them with `asrkit evaluate`. "
            'If they are references, remove "confidence".'
        )


def score_files(
    files: Sequence[Hypotheses], normalizer: Normalizer | None, *, automatic: bool
) -> list[FileResult]:
    """All under one normaliser: with `automatic`, if any file's texts plainly differ in style."""
    results = [_raw_result(*file) for file in files]
    automatic = automatic and any(x.mismatch for x in results)
    return [
        replace(x, normalized=normalize(x.raw, normalizer, x.corpus.path, automatic=automatic))
        for x in results
    ]


def _raw_result(path: str, rows: list[Row], marks: list[str]) -> FileResult:
    texts = Comparison([x.utterance.text for x in rows], [x.hypothesis for x in rows])
    raw = Scored([*range(len(rows))], [x.pair for x in rows], texts)
    faults = {n: x.fault for n, x in enumerate(rows) if x.fault}
    may_be_faulty = faults or {*raw.pairs} != {NO_PAIR}
    corpus = Corpus.of(x.utterance._replace(audio=x.local_audio, is_command=False) for x in rows)
    unreadable = [x for x in marks if x.startswith(Skipped.NOT_DECODED)]
    return FileResult(
        corpus=replace(corpus, path=path),
        raw=raw,
        normalized=None,
        mismatch=raw.mismatch(faults),
        faults=faults if may_be_faulty else None,
        unreadable=[x.removeprefix(Skipped.NOT_DECODED) for x in unreadable],
        warnings=[*_warnings(rows, len(marks) - len(unreadable))],
    )


def _warnings(rows: list[Row], skipped: int) -> Iterator[str]:
    if skipped:
        yield f"Rows that are marked {Skipped.KEY}, and left out: {skipped:,}."
    if all(x.utterance.text == comparable(x.hypothesis) for x in rows):
        yield (
            'Every hypothesis equals its reference. If "text" holds pseudo-labels from this '
            "system, the score says nothing."
        )
    uncounted = (x.utterance for x in _without_errors(rows))
    if any(x.offset and "confidence" in (x.fields or {}) for x in uncounted):
        yield (
            "If `asrkit segment` wrote these rows, the score flatters its model: each text is a "
            "pseudo-label, or was kept for agreeing with the hypothesis."
        )
    named = (x for x in rows if x.utterance.has_own_id or x.utterance.audio)
    times = Counter((x.utterance.unique_id, x.utterance.text, x.part, x.task) for x in named)
    if repeats := times.total() - len(times):
        yield f"Rows that repeat an earlier row's utterance, and are scored again: {repeats:,}."
