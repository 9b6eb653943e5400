"""Turn a lhotse `CutSet` into a `Batch`, so that lhotse's samplers and mixing work as they are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NoReturn

import numpy as np
from lhotse import CutSet, SupervisionSegment
from lhotse.cut import Cut, MixedCut
from torch.utils.data import Dataset

from asrkit.data.audio.loading import to_mono
from asrkit.data.dataset import Example, collate
from asrkit.data.readers.fields import clean_text, lhotse_fields
from asrkit.data.records import RowError
from asrkit.errors import UserError, first_line
from asrkit.settings import check_type, has_type
from asrkit.text.tokenizer import Tokenizer
from asrkit.types import Batch

OVERHANG_TOLERANCE = 0.05  # seconds; it covers rounded times, and is too short to hold a word
MERGED_CHANNEL = -1  # lhotse's mark of a supervision merged from several tracks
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
        tokenizer: The model's, as `module.tokenizer`. It gets each supervision's language.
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
        tracks = list(_speech_tracks(cut))
        supervisions = [s for start, track in tracks for s in _inside(track, start, cut.duration)]
        supervisions.sort(key=lambda supervision: supervision.start)
        texts, tokens = [], []
        for language, run in groupby(supervisions, lambda supervision: supervision.language):
            texts.append(clean_text(" ".join(supervision.text for supervision in run)))
            tokens += self.tokenizer.encode_known(texts[-1], language)
        fields: dict[str, Any] = {}
        for item in [*(track for _, track in tracks), *supervisions]:
            speaker = {"speaker": item.speaker} if vars(item).get("speaker") else {}
            fields = lhotse_fields(vars(item)) | speaker | fields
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


def _speech_tracks(cut: Cut, offset: float = 0.0) -> Iterator[tuple[float, Cut]]:
    """The unmixed cuts within `cut` that are not added noise, each with its start in seconds."""
    if not isinstance(cut, MixedCut):
        yield offset, cut
        return
    tracks = [track for track in cut.tracks if not track.mute]
    speech = [t for t in tracks if t.snr is None and any(s.text for s in t.cut.supervisions)]
    # lhotse covers a cut with several noise tracks at one SNR, of which some may miss the speech.
    noise_snrs = {t.snr for t in tracks if any(_overlap(t, other) for other in speech)} - {None}
    for track in tracks:
        if track.snr not in noise_snrs:
            yield from _speech_tracks(track.cut, offset + track.offset)


def _overlap(a: Any, b: Any) -> bool:
    """Whether two tracks of a mixed cut sound at the same time."""
    end = min(a.offset + a.cut.duration, b.offset + b.cut.duration)
    return end - max(a.offset, b.offset) > OVERHANG_TOLERANCE


def _inside(track: Cut, offset: float, total: float) -> Iterator[SupervisionSegment]:
    """The transcribed supervisions of a track that starts `offset` seconds into a cut of `total`.

    Their times count from the cut's start. One that is cut through raises `RowError`.
    """
    for supervision in (s.with_offset(offset) for s in track.supervisions):
        # merge_supervisions and fill_supervision put a whole mix's supervision on one track.
        fills = abs(supervision.start) + abs(supervision.end - total) < 1e-3
        is_of_mix = fills or supervision.channel == MERGED_CHANNEL
        start, end = (0, total) if is_of_mix else (offset, offset + track.duration)
        inside = min(supervision.end, end) - max(supervision.start, start)
        overhang = max(start - supervision.start, supervision.end - end)
        if not supervision.text or supervision.text.isspace():
            continue
        if overhang <= OVERHANG_TOLERANCE:
            yield supervision
        elif inside > OVERHANG_TOLERANCE:
            raise RowError(
                f"supervision {supervision.id} reaches {overhang:.2f} s beyond it, so the text "
                "has words that the audio lacks. Cut between supervisions, as "
                "trim_to_supervisions(keep_overlapping=False) does."
            )
