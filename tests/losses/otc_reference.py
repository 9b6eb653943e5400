"""OTC from its definition: every label string that a transcript allows, with every alignment."""

import itertools
import math
import random
from collections import defaultdict

import torch

from asrkit.losses.otc.graph import Graphs, StarWeights
from asrkit.losses.otc.loss import best_paths, otc_loss
from asrkit.types import Padded, Pronunciations

BLANK, STAR = 3, 4


def readings(transcript, stars, limit):
    """Each path of up to `limit` labels: its labels, weight, and counts of both kinds of star."""

    def before_silence(word, labels, weight, counts):
        if transcript.silence is None:
            yield from before_word(word, labels, weight, counts)
        else:
            for silence in ((), (transcript.silence,)):
                yield from before_word(word, labels + silence, weight + math.log(0.5), counts)

    def before_word(word, labels, weight, counts):
        if len(labels) > limit or weight == -math.inf:
            return
        bypasses, self_loops = counts
        starred = (*labels, STAR)
        yield from before_silence(
            word, starred, weight + stars.self_loop, (bypasses, self_loops + 1)
        )
        if word == len(transcript.words):
            yield labels, weight, counts
            return
        spellings = ([x for x in y if x not in transcript.spaces] for y in transcript.words[word])
        bypass = stars.bypass + stars.per_token * (min(map(len, spellings)) or 1)
        yield from before_silence(word + 1, starred, weight + bypass, (bypasses + 1, self_loops))
        for tokens in transcript.words[word]:
            yield from before_silence(word + 1, (*labels, *tokens), weight, counts)

    return before_silence(0, (), 0.0, (0, 0))


def all_paths(logits, transcript, stars):
    """Each path's log score (N,), label on each frame (N, T), and counts of stars (N, 2)."""
    frames, alignments = len(logits), defaultdict(list)
    for alignment in itertools.product(range(STAR + 1), repeat=frames):
        labels = tuple(label for label, _ in itertools.groupby(alignment) if label != BLANK)
        alignments[labels].append(alignment)
    paths = [
        (weight, *counts, *alignment)
        for labels, weight, counts in readings(transcript, stars, frames)
        for alignment in alignments[labels]
    ]
    table = torch.tensor(paths, dtype=torch.float64).reshape(len(paths), 3 + frames)
    weights, counts, labels = table[:, 0], table[:, 1:3], table[:, 3:].long()
    probabilities = logits.double().softmax(1)
    log_probs = torch.cat([probabilities, probabilities[:, :BLANK].mean(1, keepdim=True)], 1).log()
    return weights + log_probs[torch.arange(frames), labels].sum(1), labels, counts


def random_batch(seed, frames=(5, 0, 3, 4), words=(2, 0, 3, 1), most_alternatives=2):
    """Logits, transcripts and star weights. With three tokens, equal neighbours are common."""
    draw = random.Random(seed)

    def word():
        count = draw.randint(1, most_alternatives)
        return [draw.choices(range(BLANK), k=draw.randint(1, 3)) for _ in range(count)]

    silence = 0 if seed % 2 else None
    spaces = frozenset([1] if seed % 3 else [])
    transcripts = [Pronunciations([word() for _ in range(n)], silence, spaces) for n in words]
    is_on = seed % 8 < 4, seed % 4 < 2
    weights = [draw.uniform(-2, 1) if on else -math.inf for on in is_on]
    stars = StarWeights(*weights, per_token=draw.uniform(-1, 0))
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(len(frames), max(frames), BLANK + 1, generator=generator)
    return Padded(logits, torch.tensor(frames)), transcripts, stars


def results(logits, transcripts, stars, backend):
    """All that asrkit computes, with a row for each utterance, on the device of `logits`."""
    values = logits.values.detach().requires_grad_()
    graphs = Graphs.of(transcripts, values.shape[2] - 1, stars)
    log_probs = logits.with_values(values.log_softmax(2))
    losses, counts = otc_loss(log_probs, graphs, backend)
    [gradient] = torch.autograd.grad(losses.sum(), values)
    scores, states = best_paths(log_probs, graphs, backend)
    labels = torch.tensor([*graphs.labels, -1]).to(states.device, non_blocking=True)[states]
    sums = {"loss": losses.detach(), "gradient": gradient, "stars": counts}
    return sums | {"best score": scores, "best path": labels}


def assert_as_defined(logits, transcripts, stars, backend, device="cpu"):
    actual = results(logits.to(torch.device(device)), transcripts, stars, backend)
    for b, (own, transcript) in enumerate(zip(logits.unbind(), transcripts, strict=True)):
        own = own.clone().requires_grad_()
        scores, labels, counts = all_paths(own, transcript, stars)
        loss = -scores.logsumexp(0)
        gradient, path = (
            torch.zeros_like(logits.values[b]),
            torch.full(logits.values.shape[1:2], -1),
        )
        best = torch.tensor(-math.inf)
        if len(scores):
            [gradient[: len(own)]] = torch.autograd.grad(loss, own)
            best, path[: len(own)] = scores.max(), labels[scores.argmax()]
        expected = {"loss": loss, "gradient": gradient, "stars": scores.softmax(0) @ counts}
        expected |= {"best score": best, "best path": path}
        row = {name: x[b].cpu() for name, x in actual.items()}
        torch.testing.assert_close(row, expected, atol=1e-5, rtol=0, check_dtype=False)
