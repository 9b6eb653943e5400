"""A loaded model that turns audio into text."""

import copy
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from typing import Any, Self, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.audio.agc import with_agc
from asrkit.data.audio.downmix import describe_differing
from asrkit.data.audio.loading import check_sample_rate
from asrkit.data.audio.vad import chunks_of
from asrkit.data.corpus import Corpus
from asrkit.data.dataset import SpeechDataset, batch_loader
from asrkit.data.records import Channels, RowError, Utterance
from asrkit.data.sampling.plan import Plan, plan_by_windows, plan_in_length_order
from asrkit.data.sampling.prefetch import Prefetching
from asrkit.data.sampling.windows import ShardedCorpora
from asrkit.data.storage.cache import current_cache
from asrkit.data.storage.paths import forget_stores
from asrkit.data.validation.formats import refuse_other_formats
from asrkit.distributed.collectives import Ranks
from asrkit.distributed.device import find_device
from asrkit.errors import UserError
from asrkit.heads.search import search
from asrkit.inference.chunks import Decoded, Halving, cut_clip, joined, report_left_out
from asrkit.inference.inputs import Audio, clips_of, read_inputs
from asrkit.inference.options import Decoding, refuse_offline_head
from asrkit.inference.precision import InferencePrecision, convert_weights, dtypes_of
from asrkit.inference.prompts import PromptCheck
from asrkit.inference.resuming.journal import Journal
from asrkit.inference.stored_features import (
    format_of_model,
    no_audio,
    overlapping_chunks,
    read_feature_inputs,
    without_overlaps,
)
from asrkit.inference.stream import Stream, refuse_unstreamable, transcribe_in_blocks
from asrkit.inference.transcript import Outcome, Transcript, describe_fault
from asrkit.kernels.tf32 import allow_tf32
from asrkit.settings import check_path, check_type, check_value
from asrkit.text.prompts.prompter import Prompter
from asrkit.types import Batch, Padded, Prompt

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def load(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    precision: InferencePrecision = 32,
    tf32: bool = True,
    trust_code: bool = False,
    **decoding: Any,
) -> "Recognizer":
    """Load a model for inference.

    Args:
        model: A `.safetensors`, `.ckpt` or `.nemo` file, a run folder (its best model), a
            Transformers folder, or a Hugging Face id.
        device: Such as "cpu" or "cuda:1". The default is a GPU if there is one.
        precision: Of the encoder: 32, "int8", "bf16-true", "bf16-mixed", "16-mixed", or "auto".
        tf32: Let a GPU use TF32 for what stays in float32, as validation does.
        trust_code: Build the classes outside asrkit that the model names, which runs their code.
        **decoding: The `decoding` keys, such as `head="ctc"`, `beam=4` or `lm="model.arpa"`, and
            for a model that takes a prompt `source_lang="en"`, `target_lang="de"` or `pnc=False`.

    Raises:
        UserError: If the model cannot be read, or an argument does not suit it.
    """
    check_path("model", model)
    check_type("device", device, str | int | torch.device | None, 'a name, such as "cuda:1"')
    check_type("trust_code", trust_code, int | None, "True or False")
    check_type("tf32", tf32, bool, "True or False")
    options = Decoding.parse(decoding)
    chosen = find_device("auto" if device is None else device)
    check_value("precision", precision, InferencePrecision)
    autocast, weight_type = dtypes_of(precision, chosen)
    bundle = load_bundle(model, trust_code=trust_code)
    return Recognizer(bundle, chosen, options, autocast, weight_type=weight_type, tf32=tf32)


@dataclass
class Recognizer:
    """A model on a device, with its decoding options. `asrkit.load` makes one."""

    bundle: ModelBundle
    device: torch.device
    decoding: Decoding = field(default_factory=Decoding)
    precision: torch.dtype = torch.float32  # for autocast
    batch_duration: float = 200.0
    num_workers: int = 0
    show_progress: bool = False
    ranks: Ranks = field(default_factory=Ranks)  # the batches are sharded across them
    weight_type: torch.dtype = torch.float32  # to which the bundle's encoder is converted
    tf32: bool = True
    timed: bool = True  # if not, words get times only where the search itself finds them
    journal: Journal = field(default_factory=Journal)  # see `resuming`

    def __post_init__(self) -> None:
        self.model = self.bundle.model
        head = self.decoding.choose_head(self.bundle)
        prompter = self.bundle.prompter(self.decoding.prompt_fields)
        self.prompts = PromptCheck(prompter, head, self.decoding.rescore, self.ranks.is_rank_zero)
        self.head, self.method = head.name, self.decoding.method(self.bundle, head, self.device)
        if self.timed or self.model.precomputed:  # whose overlapping chunks are joined by time
            self.method = replace(self.method, timed=True)
        self.longest_uncut, self.window = self.decoding.limits(self.bundle, head)
        self.decoding.choose_lookahead(self.model)
        features = self.model.precomputed
        self.feature_format = format_of_model(features) if features else None
        if features and not self.decoding.agc:
            raise UserError("decoding.agc has no effect on stored features. Leave it out.")
        self.agc = self.decoding.agc and not features
        self.halving = None
        if not (head.gives_times or features):
            trained = math.inf if self.decoding.window else self.bundle.longest_training_utterance
            rate, tells = self.model.sample_rate, self.ranks.is_rank_zero
            self.halving = Halving(rate, self.batch_duration, trained, tells)
        if self.decoding.stream:
            refuse_offline_head(self.model, head)
            refuse_unstreamable(self)
        convert_weights(self.model, self.weight_type, self.device)
        self.model.to(self.device).eval()

    @property
    def prompter(self) -> Prompter:
        """Makes a row's prompt from its fields and the `decoding` keys."""
        return self.prompts.prompter

    def prompted(self, keys: dict[str, Any]) -> Self:
        """A recognizer with the same model, and these keys of the prompt in place of its own."""
        other = copy.copy(self)
        other.prompts = self.prompts.with_keys(keys)
        return other

    def check_prompts(self, corpora: Iterable[Corpus]) -> None:
        """Refuse the first row whose prompt the model lacks, or the head cannot follow."""
        self.prompts.check(chain(*corpora))

    def stream(self, *, sample_rate: int | None = None, **prompt: Any) -> Stream:
        """Start streaming recognition of one utterance of any length, with greedy search.

        Args:
            sample_rate: Of the audio that will be fed, in Hz. The default is the model's own.
            **prompt: Keys of the prompt, such as `source_lang`, as for `transcribe`.
        """
        refuse_offline_head(self.model, self.prompts.head)
        if not (self.method.is_greedy or self.method.trie):  # `Stream` refuses a lexicon
            raise UserError("A stream's search is greedy. Leave beam, lm and boost out.")
        if self.weight_type != torch.float32:
            raise UserError("A stream runs in float32. Leave precision out.")
        if sample_rate is not None:
            check_sample_rate(sample_rate)
        prompts = self.prompts.with_keys(prompt).for_arrays(1)
        return Stream(self.bundle, self.head, sample_rate or self.model.sample_rate, prompts)

    def transcribe(
        self,
        inputs: Iterable[Audio] | Audio,
        *,
        sample_rate: int | None = None,
        channels: Channels = "average",
        **prompt: Any,
    ) -> list[Transcript]:
        """Transcribe audio of any length.

        Args:
            inputs: One or more of: the path or URL of an audio file, a folder or a corpus; an array
                or tensor of floats from -1 to 1 or of integer PCM, (samples,) or with a channel
                axis; the bytes of an audio file, or an open binary file; an audio object, a row or
                a column of `datasets`. A model of stored features takes a corpus of those, or an
                array (frames, width).
            sample_rate: Of the arrays and tensors, in Hz. Other inputs give their own.
            channels: "average", a channel's number from 0, or "split" for an utterance a channel.
            **prompt: `source_lang`, `target_lang`, `pnc` and the prompt's other keys, in place of
                those given to `load`. The fields of a corpus's rows come before both.

        Returns:
            A transcript for each utterance, in input order. Unreadable audio raises `UserError`.
        """
        if prompt:
            return self.prompted(prompt).transcribe(
                inputs, sample_rate=sample_rate, channels=channels
            )
        check_value("channels", channels, Channels)
        forget_stores()
        if not self.feature_format:
            corpora, clips = read_inputs(inputs, sample_rate, self.model.sample_rate, channels)
        elif sample_rate is None and channels == "average":
            corpora, clips = read_feature_inputs(inputs, self.feature_format)
        else:
            raise no_audio(self.feature_format, "sample_rate and channels describe audio")
        self.prompts.check(chain(*corpora.values()), has_arrays=bool(clips))
        owners = [position for position, corpus in corpora.items() for _ in range(len(corpus))]
        positions = [position for position, _ in clips]  # an array's channels share one
        found = self.transcribe_clips(dict(enumerate(clip for _, clip in clips)))
        results = [(positions[key], replace(x, id=str(positions[key]))) for key, x in found]
        outcomes = self.transcribe_rows(self.dataset_of([*corpora.values()]))
        for position, outcome in zip(owners, outcomes, strict=True):
            if isinstance(outcome, UserError):
                raise outcome
            results.append((position, outcome))
        results.sort(key=lambda pair: pair[0])
        for position, x in results:
            if x.fault:
                log.warning(describe_fault(x, x.id if position in corpora else f"input {position}"))
        return [transcript for _, transcript in results]

    def transcribe_corpora(self, corpora: Sequence[Corpus]) -> list[Outcome]:
        """For each utterance in order, its transcript or the reason that it has none."""
        self.check_prompts(corpora)
        return self.transcribe_rows(self.dataset_of(corpora))

    def transcribe_rows(self, whole: SpeechDataset) -> list[Outcome]:
        """As `transcribe_corpora`, for rows whose prompts have been checked."""
        differing: set[str] = set()
        if self.decoding.stream:
            work = partial(self.stream_row, differing=differing)
            outcomes = self.for_each(whole, range(len(whole)), work, "Streaming", differing)
        else:
            outcomes = self.transcribe_in_batches(whole, differing)
        self.warn_of_channels(differing)
        in_order = [outcomes[row] for row in range(len(whole))]
        if self.ranks.is_rank_zero:
            report_left_out(in_order, whole.durations.sum())
        return in_order

    def stream_row(self, row: Utterance, differing: set[str]) -> Transcript:
        prompts = self.prompter.prompts([row.fields])
        return transcribe_in_blocks(self.bundle, self.head, row, differing, prompts)

    def dataset_of(self, corpora: Sequence[Corpus]) -> SpeechDataset:
        """Refuses rows that are not of the stored features which the model takes, if it does."""
        if self.feature_format:
            refuse_other_formats(chain(*corpora), self.feature_format)
        return SpeechDataset(corpora, sample_rate=self.model.sample_rate)

    def warn_of_channels(self, differing: set[str]) -> None:
        """Every rank calls this, with the recordings in which it found channels that differ."""
        differing = set().union(*self.ranks.gather(differing))
        if differing and self.ranks.is_rank_zero:
            log.warning(describe_differing(differing))

    def transcribe_in_batches(
        self, whole: SpeechDataset, differing: set[str]
    ) -> dict[int, Outcome]:
        """By row. Long utterances are cut into chunks, which are batched with the short ones."""
        is_long, rate = whole.durations > self.longest_uncut, whole.sample_rate
        vad = partial(chunks_of, window=self.window, differing=differing)
        if self.feature_format:
            vad = partial(overlapping_chunks, window=self.window)
        long_rows = np.flatnonzero(is_long).tolist()
        cut = self.for_each(whole, long_rows, vad, "Finding speech (VAD)", differing)
        chunks = [chunk for own in cut.values() if isinstance(own, list) for chunk in own]
        dataset = SpeechDataset([*whole.corpora, Corpus.of(chunks)], sample_rate=rate, agc=self.agc)
        chunk_rows = range(len(whole), len(dataset))
        rows = [*np.flatnonzero(~is_long).tolist(), *chunk_rows]
        done, outcomes = self.journal.recall(dataset, rows, differing), dict[int, Outcome]()
        for batch in self.batches(dataset, np.array([x for x in rows if x not in done], np.int64)):
            prompts = self.prompter.prompts(batch.fields)
            are_chunks = [row >= len(whole) for row in batch.rows]
            found = self.decode_and_halve(batch.audio, batch.ids, prompts, are_chunks)
            outcomes.update(decoded := dict(zip(batch.rows, found, strict=True)))
            outcomes.update({row: UserError(why) for row, why in batch.unreadable.items()})
            differing |= batch.differing_channels
            self.journal.record(dataset, decoded, differing)
        outcomes = self.ranks.merge(outcomes) | done
        of_chunks = (outcomes[row] for row in chunk_rows)
        for row, own in cut.items():
            outcomes[row] = (
                own
                if isinstance(own, UserError)
                else joined(whole.utterance(row), own, of_chunks, self.join)
            )
        return outcomes

    def join(
        self, utterance_id: str, chunks: Sequence[tuple[float, Transcript]], left_out: float
    ) -> Transcript:
        """One transcript of a long utterance's `chunks`, each given with its start time."""
        if self.feature_format:
            chunks = without_overlaps(chunks, self.window)
        return Transcript.join(utterance_id, chunks, left_out)

    def for_each(
        self,
        data: SpeechDataset,
        rows: Sequence[int],
        work: Callable[[Utterance], Result],
        title: str,
        differing: set[str] | None = None,
    ) -> dict[int, Result | UserError]:
        """Shard `rows` across the ranks, and return the results of all of them in row order."""
        differing = set() if differing is None else differing
        results: dict[int, Result | UserError] = {}
        done = self.journal.recall(data, rows, differing)
        rows = [row for row in rows if row not in done]
        for row in self.bar(rows[self.ranks.shard], desc=title, unit=" files"):
            utterance = data.utterance(row)
            try:
                results[row] = work(utterance)
                self.journal.record(data, {row: results[row]}, differing)
            except RowError as error:
                results[row] = UserError(f"{utterance.origin}: {error}")
        return dict(sorted((self.ranks.merge(results) | done).items()))

    def batches(self, dataset: SpeechDataset, rows: np.ndarray) -> Iterator[Batch]:
        """This rank's shard of the batches of `rows`, which are sorted by duration."""
        sharded = ShardedCorpora(dataset.corpora, current_cache().limit)
        durations, windows = dataset.durations[rows], sharded.windows_in_order()[rows]
        positions = plan_by_windows(durations, windows, batch_duration=self.batch_duration)
        plan, on_gpu = Plan(rows[positions.rows], positions.bounds), self.device.type == "cuda"
        own = plan[self.ranks.shard]
        loader = batch_loader(dataset, own, num_workers=self.num_workers, pin_memory=on_gpu)
        prefetching = Prefetching(loader, sharded, plan, len(self.ranks))
        for batch in self.bar(prefetching, desc="Decoding", unit=" batches"):
            yield batch.to(self.device)

    def bar(self, items: Iterable[Any], **options: Any) -> Iterable[Any]:
        """`items` under a progress bar with tqdm's `options`, if `show_progress` is set."""
        disable = None if self.show_progress else True  # with None, tqdm shows only on a terminal
        return tqdm(items, delay=2, leave=False, disable=disable, **options)

    def prepare_clip(self, audio: Audio, sample_rate: int | None, name: str) -> np.ndarray:
        """`audio` as float32 mono (samples,) at the model's rate. Errors call it `name`."""
        [clip] = clips_of(audio, name, sample_rate, self.model.sample_rate)
        return clip

    def transcribe_clips(self, clips: dict[int, np.ndarray]) -> Iterator[tuple[int, Transcript]]:
        """Yield each key of `clips` with the transcript of its prepared audio (samples,)."""
        if self.decoding.stream:
            for key, clip in clips.items():
                (stream := self.stream()).feed(clip)
                yield key, stream.finish(str(key))
            return
        rate, is_audio = self.model.sample_rate, not self.feature_format
        long = {key for key, clip in clips.items() if len(clip) > self.longest_uncut * rate}
        left_out = {key: len(clip) / rate for key, clip in clips.items()}
        chunks = []
        for key, clip in clips.items():
            parts = cut_clip(clip, rate, self.window, is_audio) if key in long else [(0.0, clip)]
            for start, part in parts:
                chunks.append((key, start, with_agc(part, rate) if self.agc else part))
                left_out[key] -= len(part) / rate
        durations = np.array([len(samples) / rate for *_, samples in chunks])
        found: dict[int, dict[float, Transcript]] = {key: {} for key in clips}
        for members in plan_in_length_order(durations, batch_duration=self.batch_duration):
            keys, starts, samples = zip(*(chunks[member] for member in members), strict=True)
            audio = Padded.stack([*map(torch.from_numpy, samples)]).to(self.device)
            prompts, are_chunks = self.prompts.for_arrays(len(keys)), [x in long for x in keys]
            transcripts = self.decode_and_halve(audio, [*map(str, keys)], prompts, are_chunks)
            for key, start, transcript in zip(keys, starts, transcripts, strict=True):
                found[key][start] = transcript
        for key in clips:
            own = sorted(found[key].items())
            yield key, self.join(str(key), own, left_out[key]) if key in long else own[0][1]

    def decode_and_halve(
        self, audio: Padded, ids: Sequence[str], prompts: Sequence[Prompt], are_chunks: list[bool]
    ) -> list[Transcript]:
        """As `decode`, and then with `Halving` where the head needs it."""
        found = self.decode(audio, ids, prompts)
        if self.halving is None:
            return found
        clips = map(Decoded, audio.unbind(), prompts or repeat(None), found, are_chunks)
        return self.halving.settle([*clips], self.decode)

    def decode(
        self, audio: Padded, ids: Sequence[str], prompts: Sequence[Prompt] = ()
    ) -> list[Transcript]:
        """Transcribe one batch of `audio` (B, samples), without cutting it, under these `ids`.

        Without `prompts`, a model that takes one gets that of the `decoding` keys.
        """
        prompts = prompts or self.prompts.for_arrays(len(ids))
        with allow_tf32(self.tf32):
            by_head = search(self.model, audio, [self.head], self.precision, self.method, prompts)
        spell = partial(Transcript.from_hypothesis, bundle=self.bundle, nbest=self.decoding.nbest)
        return [*map(spell, ids, by_head[self.head], audio.lengths.tolist())]
