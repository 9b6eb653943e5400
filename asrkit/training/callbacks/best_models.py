"""The models that a run keeps: the best ones in validation, and the last."""

import json
import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from asrkit.checkpoint.model_file import ModelBundle, stored_step, write_model_file
from asrkit.checkpoint.run_models import top_file, top_files
from asrkit.data.dataset import SpeechDataset
from asrkit.distributed.collectives import Ranks
from asrkit.files import link_file, make_folder, write_text
from asrkit.training.run_folder import RunFolder, keep_copy, read_json
from asrkit.training.validation.heads import HIGHEST_TELLING_WER, best_first, better_head
from asrkit.training.validation.scorer import Scorer
from asrkit.training.validation.scoring import ValidationScoring

log = logging.getLogger(__name__)

Tried = dict[float, dict[str, Scorer]]  # by an interpolation's weight, then by validation set


@dataclass
class Validations:
    """The validated steps with the fewest errors, best first. `last.ckpt` stores these fields."""

    ranking: list[dict[str, Any]] = field(default_factory=list)  # each: step, `BestModels.scores`
    last_step: int | None = None
    # These two hold the CER if the run ranks by that.
    last_wer: dict[str, float] | None = None
    untouched_wer: dict[str, float] | None = None  # of the pretrained model

    def add(self, step: int, scores: dict[str, Any], keep: int) -> int | None:
        """Rank `step`, and return its place if it is among the `keep` best."""
        entry = {"step": step, **scores}
        others = [other for other in self.ranking if other["step"] != step]
        ranked = sorted([*others, entry], key=sort_key)
        self.ranking, self.last_step, self.last_wer = ranked[:keep], step, by_head(entry)
        return self.ranking.index(entry) if entry in self.ranking else None


def sort_key(entry: dict[str, Any]) -> tuple[float, ...]:
    """Of equals, the one that was scored on more comes first, then the later one."""
    return *rates(entry), entry.get("unreadable", 0), -entry["step"]


def by_head(entry: dict[str, Any]) -> dict[str, float]:
    return entry["cer" if "cer" in entry else "wer"]


def rates(entry: dict[str, Any]) -> list[float]:
    """The first head decides, by its CER if its WER tells too little, and then any other."""
    first, second = [*by_head(entry).values(), math.inf][:2]
    return [min(first, HIGHEST_TELLING_WER), entry.get("telling_cer", first), second]


@dataclass
class BestModels:
    """Every rank keeps the ranking, and rank 0 writes."""

    folder: RunFolder
    keep: int  # in top/
    ranks: Ranks
    scoring: ValidationScoring
    sets: dict[str, SpeechDataset]  # for validation, by name
    validations: Validations = field(default_factory=Validations)
    interpolations: list[dict[str, Any]] = field(default_factory=list)  # as ranked, with a weight

    def scores(self, scorers: dict[str, Scorer]) -> dict[str, Any]:
        """Each head's error rate over all sets, with the unreadable utterances wholly wrong.

        So a validation gains nothing by losing some, and those that lose the same stay in order.
        The default head comes first. With prompts, translations count as transcripts do, and the
        head that writes them comes first.
        """
        totals = {head: scores.total for head, scores in best_first(scorers).items()}
        for name, scorer in scorers.items():
            lost = [self.sets[name].utterance(row) for row, _ in scorer.unreadable]
            for head in totals:
                totals[head] += scorer.as_deleted(head, lost).total
        rate = self.scoring.ranks_by
        errors = {head: x.characters if rate == "cer" else x.words for head, x in totals.items()}
        scores: dict[str, Any] = {rate: {head: x.rate for head, x in errors.items()}}
        [first, *_] = totals.values()
        if rate == "wer" and first.words.rate >= HIGHEST_TELLING_WER:
            scores["telling_cer"] = first.characters.rate
        if default := better_head(scorers):
            scores["default_head"] = default
        if unreadable := sum(len(scorer.unreadable) for scorer in scorers.values()):
            scores["unreadable"] = unreadable
        return scores

    def save_if_among_best(self, step: int, scorers: dict[str, Scorer]) -> None:
        place = self.validations.add(step, self.scores(scorers), keep=max(1, self.keep))
        if place is None or not self.ranks.is_rank_zero:
            return
        [first, *_] = scorers.values()
        bundle = replace(first.bundle, step=step, default_head=better_head(scorers))
        top = top_file(self.folder.path, step)
        if self.keep:
            make_folder(self.folder.top)
            write_model_file(bundle, top)
        if place > 0 or self.best_interpolation():
            return
        if self.keep:
            link_file(top, self.folder.best_model)
        else:
            write_model_file(bundle, self.folder.best_model)

    def keep_displaced_models(self, step: int, *, has_gone_back: bool) -> None:
        """Those from after the checkpoint of `step`, and a best one that no longer competes."""
        for path in (self.folder.best_model, self.folder.last_model):
            if self.ranks.is_rank_zero and (own := stored_step(path)):
                is_unranked = path == self.folder.best_model and not self.validations.ranking
                if (has_gone_back and own > step) or (is_unranked and own <= step):
                    log.warning(f"{path.name}, of step {own:,}, is kept as {keep_copy(path).name}.")

    def restore_best_model(self, step: int) -> None:
        """`best.safetensors` may be gone, or be from after the checkpoint of `step`."""
        path, ranking = self.folder.best_model, self.validations.ranking

        def is_intact() -> bool:
            is_later = (stored_step(path) or 0) > step and not self.best_interpolation()
            return not ranking or (path.exists() and not is_later)

        def relink() -> list[dict[str, Any]]:
            self.folder.interpolations.unlink(missing_ok=True)  # to be tried again
            kept = [x for x in ranking if top_file(self.folder.path, x["step"]).exists()]
            if not path.exists():
                now = f"step {kept[0]['step']:,} from top/" if kept else "the next one validated"
                log.warning(f"{path} is gone, so the best model is {now}.")
            if kept:
                link_file(top_file(self.folder.path, kept[0]["step"]), path)
            return kept

        if not self.ranks.broadcast(is_intact):
            self.validations.ranking, self.interpolations = self.ranks.broadcast(relink), []

    def delete_outranked(self) -> None:
        best = {top_file(self.folder.path, entry["step"]) for entry in self.validations.ranking}
        for path in set(top_files(self.folder.path)) - best:
            path.unlink()

    def save_last_model(self, bundle: ModelBundle, step: int, *, has_trained: bool) -> None:
        """`has_trained` is of this command. A link, if the step's validation saved the model."""
        if not self.ranks.is_rank_zero:
            return
        if not has_trained and stored_step(self.folder.last_model) == step:
            return
        ranked = [entry["step"] for entry in self.validations.ranking]
        top = top_file(self.folder.path, step)
        # A fine-tuning run's step 0 is the pretrained model, without any new vocabulary or head.
        is_saved = step > 0 and step in ranked
        if is_saved and top.exists():
            link_file(top, self.folder.last_model)
        elif is_saved and not self.keep and not self.best_interpolation():
            link_file(self.folder.best_model, self.folder.last_model)
        else:
            write_model_file(replace(bundle, step=step), self.folder.last_model)

    def best_interpolation(self) -> dict[str, Any] | None:
        """The interpolation that `best.safetensors` holds, if any has beaten every step."""
        best = min([*self.validations.ranking[:1], *self.interpolations], key=rates, default=None)
        return best if best in self.interpolations else None

    def save_interpolations(
        self, step: int, tried: Tried, at: Callable[[float], AbstractContextManager[ModelBundle]]
    ) -> None:
        """An interpolation is written only if it is the best model."""
        entries = [{"step": step, "weight": w, **self.scores(x)} for w, x in tried.items()]
        self.interpolations += entries
        if not self.ranks.is_rank_zero:
            return
        best = self.best_interpolation()
        if best and best in entries:
            with at(best["weight"]) as bundle:
                mixed = replace(bundle, step=step, default_head=best.get("default_head"))
                write_model_file(mixed, self.folder.best_model)
            top_file(self.folder.path, 0).unlink(missing_ok=True)  # only a copy of MODEL
        # The scores have a file of their own, or last.ckpt would be written again for them.
        write_text(self.folder.interpolations, json.dumps(self.interpolations, indent=2) + "\n")

    def load_interpolations(self) -> None:
        """Interpolations scored before the validation sets last changed no longer compete."""

        def read() -> list[dict[str, Any]]:
            path = self.folder.interpolations
            if self.validations.untouched_wer is None:
                path.unlink(missing_ok=True)
            return read_json(path, [])

        self.interpolations = self.ranks.broadcast(read)
