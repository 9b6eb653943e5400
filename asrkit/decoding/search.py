"""What every search shares: its options, and the encoder states that it starts from."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from asrkit.decoding.lexicon_beam import Trie
from asrkit.decoding.lm.fusion import Fusion
from asrkit.errors import UserError
from asrkit.limits import SHORTEST_SPEECH_SECONDS
from asrkit.nn.model import SpeechModel
from asrkit.types import Hypothesis, Padded, Prompt

# The scores that one step of a beam search holds at once. With its copies, each takes 40 bytes.
MAX_CANDIDATES = 2**24

Search = Callable[[Padded], list[Hypothesis]]


@dataclass(frozen=True)
class Method:
    """How to search. With shallow fusion, a width of 1 is a beam search too."""

    beam: int = 1
    nbest: int = 1
    fusion: Fusion | None = None
    graphed: Search | None = None  # from `Head.graphed_search`, for that head's greedy search
    utterances_at_once: int | None = None  # or the whole batch
    timed: bool = False  # a head that gives times aligns the hypotheses of one that does not
    rescore: float | None = None  # rescore the beam, and add its own scores with this weight
    trie: Trie | None = None  # of a lexicon, to whose words the search keeps

    @property
    def is_greedy(self) -> bool:
        return self.beam == 1 and self.fusion is None and self.trie is None


GREEDY = Method()


def refuse_bad_scores(hypotheses: Iterable[Hypothesis]) -> None:
    if not all(math.isfinite(hypothesis.score) for hypothesis in hypotheses):
        raise UserError(
            "The search's scores are not finite. The weights of the model's head are damaged, or "
            "a weight under decoding is far too large."
        )


def encode(
    model: SpeechModel, audio: Padded, precision: torch.dtype, prompts: Sequence[Prompt] = ()
) -> Padded:
    """Finite float32 encoder states (B, T, dim). A clip too short for speech gets length 0."""
    with torch.autocast(audio.values.device.type, precision, enabled=precision != torch.float32):
        encoded = model(centred(audio, shortest_input(model)), prompts)
    has_speech = audio.lengths >= SHORTEST_SPEECH_SECONDS * model.sample_rate
    encoded = Padded(encoded.values.float(), encoded.lengths * has_speech)
    values = encoded.values.masked_fill(~encoded.mask()[..., None], 0.0)
    return encoded.with_values(refuse_non_finite(values))


def shortest_input(model: SpeechModel) -> int:
    """The samples to which every head wants a clip padded. That would shift another's times."""
    seconds = min(getattr(model.get_submodule(x), "shortest_audio", 0.0) for x in model.heads)
    return 0 if model.precomputed else round(seconds * model.sample_rate)


def centred(audio: Padded, samples: int) -> Padded:
    """Each clip of fewer than `samples` in the middle of that many zeros."""
    if not (audio.lengths < samples).any():
        return audio
    missing = (samples - audio.lengths).clamp(min=0).tolist()
    clips = zip(audio.unbind(), missing, strict=True)
    return Padded.stack([functional.pad(clip, (n // 2, n - n // 2)) for clip, n in clips])


def refuse_non_finite(states: Tensor) -> Tensor:
    if not states.isfinite().all():
        raise UserError(
            "The encoder's output is not finite, so it cannot be decoded. Its weights have "
            "diverged (train with a lower optim.lr), or 16 bits overflow (use "
            "trainer.precision=32)."
        )
    return states
