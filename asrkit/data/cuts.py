"""Turn a lhotse `CutSet` into a `Batch`, so that lhotse's samplers and mixing work as they are."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NoReturn

import numpy as np
from lhotse import CutSet
from lhotse.cut import Cut, MixedCut
from torch.utils.data import Dataset

from asrkit.data.audio.loading import to_mono
from asrkit.data.dataset import Example, collate
from asrkit.data.readers.fields import clean_text
from asrkit.data.readers.json_rows import Json
from asrkit.data.readers.lhotse.rows import other_fields
from asrkit.data.readers.lhotse.tracks import fields_of, speech_tracks, spoken_in
from asrkit.data.records import RowError
from asrkit.errors import UserError, first_line
from asrkit.settings import check_type, has_type
from asrkit.text.prompts.fields import PROMPTING, language_field, prompt_fields
from asrkit.text.tokenizer import Tokenizer
from asrkit.types import Batch

_USAGE = "Give the DataLoader a lhotse sampler as sampler=, and batch_size=None."


class CutDataset(Dataset[Batch]):
    """A function from a `CutSet` to a `Batch`, for use with any of lhotse's samplers.

        sampler = DynamicBucketingSampler(cuts, max_duration=100, shuffle=True)
        loader = DataLoader(CutDataset(module.tokenizer), sampler=sampler, batch_size=None)

    lhotse loads each cut's audio, which is then averaged over channels and resampled. A cut's
    transcript is its supervisions' texts in time order, and is empty if it has none. A track
    that is mixed over the speech at an SNR is noise, and adds no text. Characters and tags that
    the tokenizer cannot write are left out of the tokens.

    Args:
        tokenizer: The model's, as `module.tokenizer`. It gets each cut's `target_lang`, or
            else each supervision's language.
        sample_rate: The model's rate in hertz. Cuts may have any rate.
        cut_transforms: Functions from a `CutSet` to a `CutSet`, applied in order to each batch
            before it is loaded, such as lhotse's `CutMix` and `PerturbSpeed`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        sample_rate: int = 16000,
        *,
        cut_transforms: Sequence[Callable[[CutSet], CutSet]] | None = None,
    ) -> None:
        if not hasattr(tokenizer, "encode_known"):
            raise UserError(f"tokenizer cannot be {tokenizer!r:.80}. Give module.tokenizer.")
        if not has_type(sample_rate, int) or sample_rate < 1:
            raise UserError(f"sample_rate cannot be {sample_rate!r}. Give the model's, in hertz.")
        check_type("cut_transforms", cut_transforms, Iterable | None, "a list")
        self.tokenizer = tokenizer
        self.sample_rate = sample_rate
        self.cut_transforms = list(cut_transforms or ())
        for transform in self.cut_transforms:
            check_type("A cut transform", transform, Callable, "a function of a CutSet")

    def __getitem__(self, cuts: CutSet) -> Batch:
        """Load one batch.

        Args:
            cuts: What a sampler yields: B cuts of any type.

        Returns:
            `audio` (B, samples) and `tokens` (B, U), in the order of the transformed `cuts`.
            `ids` are cut ids and `rows` are positions in `cuts`. A cut whose audio cannot be
            read, or that holds only part of a supervision, is left out: `unreadable` maps its
            position to the reason.

        Raises:
            UserError: A cut has no recording or needs torchaudio, or `cuts` is not a `CutSet`.
        """
        if not isinstance(cuts, CutSet):
            raise UserError(f"CutDataset takes one CutSet, and got {type(cuts).__name__}. {_USAGE}")
        for transform in self.cut_transforms:
            cuts = transform(cuts)
        examples, unreadable = [], {}
        for row, cut in enumerate(cuts):
            try:
                examples.append(self._example(cut, row))
            except RowError as error:
                unreadable[row] = f"cut {cut.id}: {error}"
        return collate(examples, unreadable)

    def __getitems__(self, _: object) -> NoReturn:
        """A DataLoader calls this only if it batches by itself, as it does by default."""
        raise UserError(f"CutDataset makes whole batches, which cannot be batched again. {_USAGE}")

    def _example(self, cut: Cut, row: int) -> Example:
        samples = self._load(cut)
        tracks = list(speech_tracks(_outline(cut)))
        spoken = [said for track in tracks for said in spoken_in(track, cut.duration)]
        spoken.sort(key=lambda said: said.start)
        asked = [prompt_fields(other_fields(said.supervision)) for said in spoken]
        if any(len({own[name] for own in asked if name in own}) > 1 for name in PROMPTING):
            raise RowError(
                "its supervisions ask for different tasks. Give each a cut of its own, as "
                "trim_to_supervisions(keep_overlapping=False) does."
            )
        texts, tokens, fields = [], [], fields_of(tracks, spoken)
        for language, run in groupby(spoken, lambda said: _language(said.supervision, fields)):
            texts.append(clean_text(" ".join(said.supervision["text"] for said in run)))
            tokens += self.tokenizer.encode_known(texts[-1], language)
        return Example(row, cut.id, samples, " ".join(texts), tokens, fields)

    def _load(self, cut: Cut) -> np.ndarray:
        parts = [track.cut for track in cut.tracks] if isinstance(cut, MixedCut) else [cut]
        if not all(part.has_recording for part in parts):
            raise UserError(
                f"cut {cut.id} has no recording, and CutDataset reads audio, not stored features. "
                "Use cuts that keep their recordings."
            )
        try:
            samples = cut.load_audio()
        except Exception as error:  # lhotse asserts, and each audio backend has its own errors
            if "torchaudio-free" in str(error):  # skipping would lose every transformed cut
                raise UserError(f"cut {cut.id}: {first_line(error)}.") from error
            raise RowError(
                f"lhotse cannot load its audio ({first_line(error)}). Fix or remove the cut."
            ) from error
        if not samples.size:
            raise RowError("its audio is empty. Remove the cut.")
        return to_mono(samples.T, cut.sampling_rate, self.sample_rate, "its audio")


def _language(supervision: Json, fields: Json) -> str | None:
    """That of a supervision's text. A translation's `language` may be that of its speech."""
    target = prompt_fields(fields).get("target_lang")
    return target or supervision["language"] or language_field(fields)


def _outline(cut: Cut) -> Json:
    """Its tracks and supervisions as a manifest has them. `to_dict` would copy its arrays."""
    if isinstance(cut, MixedCut):
        return {"tracks": [vars(track) | {"cut": _outline(track.cut)} for track in cut.tracks]}
    return vars(cut) | {"supervisions": [vars(supervision) for supervision in cut.supervisions]}
