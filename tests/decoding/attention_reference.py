"""Plain searches with an attention decoder: one utterance, one hypothesis at a time, no cache."""

from typing import NamedTuple

import torch

from asrkit.types import Padded


class Path(NamedTuple):
    tokens: list[int]
    log_probs: list[float]
    score: float
    ended: bool = False


def following(decoder, states, tokens):
    """The log-probability of each token of text after `tokens`, and that of the end."""
    row = decoder(Padded.stack([states]), torch.tensor([tokens]))[0, -1].tolist()
    endings = {decoder.end, decoder.padding_token} - {None}
    text = {x: row[x] for x in range(decoder.vocabulary_size) if x not in endings}
    return text, max(row[x] for x in endings)


def greedy(decoder, states, prompt, limit):
    tokens, log_probs = [], []
    while len(tokens) < limit:
        text, end = following(decoder, states, [*prompt, *tokens])
        if end > text[best := max(text, key=text.get)]:
            return Path(tokens, log_probs, sum(log_probs) + end, ended=True)
        tokens.append(best)
        log_probs.append(text[best])
    return Path(tokens, log_probs, sum(log_probs))


def bonuses(fusion, tokens, size):
    if fusion is None:
        return [0.0] * (size + 1)
    state = fusion.start(1, torch.device("cpu"))
    for token in tokens:
        state = fusion.follow(state)[1][:, token]
    return fusion.follow(state)[0][0].tolist()


def beam(decoder, states, prompt, limit, width, fusion=None):
    """The final beam, best first."""
    paths = [Path([], [], 0.0)]
    for _ in range(limit):
        offers = [path for path in paths if path.ended]
        for tokens, log_probs, score, _ in (path for path in paths if not path.ended):
            text, end = following(decoder, states, [*prompt, *tokens])
            bonus = bonuses(fusion, tokens, decoder.vocabulary_size)
            offers.append(Path(tokens, log_probs, score + end + bonus[-1], ended=True))
            for token, own in text.items():
                offers.append(Path([*tokens, token], [*log_probs, own], score + own + bonus[token]))
        paths = sorted(offers, key=lambda path: -path.score)[:width]
    return paths


def score(decoder, states, prompt, tokens):
    total, so_far = 0.0, [*prompt]
    for token in [*tokens, decoder.end]:
        total += float(decoder(Padded.stack([states]), torch.tensor([so_far]))[0, -1, token])
        so_far.append(token)
    return total
