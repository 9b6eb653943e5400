"""Streaming recognition: text while the audio is still arriving."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import soxr
import torch
from torch import Tensor

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.audio.loading import as_samples, load_blocks, native_rate
from asrkit.data.records import Utterance
from asrkit.decoding.search import refuse_bad_scores, refuse_non_finite
from asrkit.errors import UserError
from asrkit.heads import choose_head
from asrkit.inference.transcript import Transcript
from asrkit.inference.words import token_texts
from asrkit.limits import SHORTEST_SPEECH_SECONDS
from asrkit.nn.streaming import EncoderStream, FeatureStream, obstacles_to_streaming
from asrkit.text.lexicon import Lexicon
from asrkit.types import Padded, Prompt

if TYPE_CHECKING:
    from asrkit.inference.recognizer import Recognizer

OPEN_WORDS = 2  # later tokens can still lengthen the last word, or attach it to the one before
OPEN_TOKENS = 16


class Stream:
    """Streaming recognition of one utterance, as `Recognizer.stream` starts it.

    The encoder runs on whole chunks, so the result does not depend on how the audio is split.
    """

    @torch.no_grad()
    def __init__(
        self, bundle: ModelBundle, head: str, sample_rate: float, prompts: Sequence[Prompt] = ()
    ) -> None:
        """`prompts` has the utterance's one prompt. Without it, the model's default is taken."""
        model = bundle.model
        self.search = choose_head(model, head).stream()  # first: no encoder would help this head
        if isinstance(bundle.tokenizer, Lexicon):
            raise UserError(
                "A model of phones cannot stream: it finds words by a beam search, and a stream's "
                "search is greedy. Transcribe whole utterances with it."
            )
        if model.precomputed:
            raise UserError(
                "This model takes stored features, and a stream is audio. Transcribe whole "
                "utterances with it, or train one on audio with encoder=streaming."
            )
        if obstacles := obstacles_to_streaming(model):
            raise UserError(
                f"This model cannot stream: {', '.join(obstacles)}. Transcribe whole utterances "
                "with it, or train one with encoder=streaming."
            )
        self.bundle, self.model, self.tokenizer = bundle, model, bundle.tokenizer
        self.features = FeatureStream(model.features)
        self.encoder = EncoderStream(model.encoder)  # type: ignore[arg-type]
        self.prompts = prompts or bundle.prompter().prompts([None])
        self.resampler = None
        if sample_rate != model.sample_rate:
            self.resampler = soxr.ResampleStream(sample_rate, model.sample_rate, 1, quality="HQ")
        self.text = self.settled_text = self.gap = ""
        self.settled = self.spelt = 0  # how many tokens `settled_text` and `text` cover

    def feed(self, samples: np.ndarray | Tensor) -> str:
        """Recognise the next audio.

        Args:
            samples: One channel, (samples,), of any length: floats from -1 to 1, or integer PCM.

        Returns:
            All the text so far. Later audio may still lengthen its last word.
        """
        mono = as_samples(samples, "The chunk")
        if mono.ndim == 0 or mono.shape[1:] not in ((), (1,)):  # the time axis is ambiguous
            raise UserError(f"The chunk has shape {mono.shape}. Give one channel, as (samples,).")
        self.take_in(mono.ravel(), is_last=False)
        if len(tokens := self.search.found.tokens) > self.spelt:
            self.settle(tokens[self.settled :])
            self.text, self.spelt = self.followed_by(tokens[self.settled :]), len(tokens)
        return self.text

    def settle(self, tokens: list[int]) -> None:
        """Finalise the text of the earliest of `tokens`, so that `feed` takes bounded time."""
        spans = [span for _, span in self.tokenizer.words(tokens)]
        if not spans:
            return
        cut, gap = spans[-OPEN_WORDS:][0].start, " "
        if spans[-1].stop - spans[-1].start > 2 * OPEN_TOKENS:  # the text has no spaces
            starts = [own.start for _, own in token_texts(self.tokenizer, tokens, spans[-1])]
            cut, gap = max(x for x in starts if x <= spans[-1].stop - OPEN_TOKENS), ""
        if cut:
            self.settled_text, self.gap = self.followed_by(tokens[:cut]), gap
            self.settled += cut

    def finish(self, utterance_id: str = "") -> Transcript:
        """End the stream.

        Args:
            utterance_id: The `id` of the result.

        Returns:
            The whole transcript, with word timestamps.
        """
        self.take_in(np.zeros(0, np.float32), is_last=True)
        found, samples = self.search.found, self.features.received
        return Transcript.from_hypothesis(utterance_id, found, samples, self.bundle)

    def followed_by(self, tokens: list[int]) -> str:
        """The finalised text, followed by that of `tokens`."""
        return self.gap.join(filter(None, [self.settled_text, self.tokenizer.decode(tokens)]))

    @torch.no_grad()
    def take_in(self, samples: np.ndarray, *, is_last: bool) -> None:
        """Add `samples` (samples,) and search each whole chunk, or with `is_last` all the rest."""
        features, encoder, device = self.features, self.encoder, self.model.device
        if features.has_ended:
            raise UserError("This stream has finished. Start another with `recognizer.stream()`.")
        if self.resampler:
            samples = self.resampler.resample_chunk(np.ascontiguousarray(samples), last=is_last)
        features.add(torch.tensor(np.ascontiguousarray(samples), device=device))
        features.has_ended = is_last
        if features.received < SHORTEST_SPEECH_SECONDS * self.model.sample_rate:
            return
        with torch.autocast(device.type, enabled=False):
            while features.ready >= encoder.wanted:
                self.search_in(encoder(features.take(encoder.wanted)))
            if is_last:
                self.search_in(encoder(features.take(features.ready), True))
        refuse_bad_scores([self.search.found])

    def search_in(self, encoded: Tensor) -> None:
        """Search the encoder's next states, (frames, dim)."""
        batch = Padded(encoded[None], torch.tensor([len(encoded)]))
        self.search.add(refuse_non_finite(self.model.conditioned(batch, self.prompts).values[0]))


def refuse_unstreamable(recognizer: "Recognizer") -> None:
    """Refuse an offline model, and the keys that have no effect beside `decoding.stream`."""
    prompts = [Prompt((), "", "")]  # never read: rows bring their own
    Stream(recognizer.bundle, recognizer.head, recognizer.model.sample_rate, prompts)
    is_changed = {
        "trainer.precision": {recognizer.precision, recognizer.weight_type} != {torch.float32},
        "data.num_workers": recognizer.num_workers != 0,
        "data.batch_duration": recognizer.batch_duration != type(recognizer).batch_duration,
    }
    if changed := [key for key in is_changed if is_changed[key]]:
        raise UserError(f"{changed[0]} has no effect beside decoding.stream. Leave it out.")


def transcribe_in_blocks(
    bundle: ModelBundle,
    head: str,
    utterance: Utterance,
    differing: set[str],
    prompts: Sequence[Prompt] = (),
) -> Transcript:
    """Transcribe a file block by block. Unreadable audio raises `RowError`."""
    rate = native_rate(utterance)
    stream = Stream(bundle, head, rate, prompts)
    for block in load_blocks(utterance, rate, differing):
        stream.feed(block)
    return stream.finish(utterance.id)
