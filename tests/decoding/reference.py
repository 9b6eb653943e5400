"""Searches and alignment as plain loops over one utterance's encoder states (T, dim)."""

from itertools import product

import torch

from asrkit.limits import MAX_SYMBOLS_PER_STEP
from asrkit.types import Hypothesis


def greedy_ctc(log_probs):
    blank = log_probs.shape[1] - 1
    tokens, frames, token_log_probs, score, previous = [], [], [], 0.0, blank
    for frame, row in enumerate(log_probs):
        best = int(row.argmax())
        score += float(row[best])
        if best not in (blank, previous):
            tokens.append(best)
            frames.append(frame)
            token_log_probs.append(float(row[best] - row[:-1].logsumexp(0)))
        previous = best
    return Hypothesis(tokens, frames, token_log_probs, score)


def greedy_transducer(transducer, encoded):
    """It keeps no predictor state: each prefix is run from the start, as in training."""
    joint, tokens, frames, token_log_probs, score, frame = transducer.joint, [], [], [], 0.0, 0
    while frame < len(encoded):
        states, prefixes = transducer(encoded[None], torch.tensor([tokens], dtype=torch.int64))
        logits = joint(states[0, frame], prefixes[0, -1])
        row, jumps = (part.log_softmax(-1) for part in logits.tensor_split([joint.blank + 1]))
        best, duration = int(row.argmax()), 0
        score += float(row[best])
        if joint.durations:
            duration = joint.durations[jumps.argmax()]
            score += float(jumps.max())
        if best != joint.blank:
            tokens.append(best)
            frames.append(frame)
            token_log_probs.append(float(row[best] - row[:-1].logsumexp(0)))
        must_move = best == joint.blank or frames.count(frame) == MAX_SYMBOLS_PER_STEP
        frame += max(duration, must_move)
    return Hypothesis(tokens, frames, token_log_probs, score)


def every_text(vocabulary_size, longest):
    for length in range(longest + 1):
        yield from product(range(vocabulary_size), repeat=length)


def ctc_paths(log_probs):
    """Each path of the frames: its tokens, the frame on which each starts, and its score."""
    blank = log_probs.shape[1] - 1
    for path in product(range(blank + 1), repeat=len(log_probs)):
        frames = [t for t, c in enumerate(path) if c != blank and (t == 0 or c != path[t - 1])]
        score = sum(float(log_probs[t, c]) for t, c in enumerate(path))
        yield tuple(path[t] for t in frames), frames, score


def transducer_paths(transducer, encoded, tokens, *, as_in_search):
    """Each path through `tokens`: their frames, and its score.

    A search lets any arc run past the end, and moves a blank of duration 0 by one frame.
    """
    joint = transducer.joint
    [states], [prefixes] = transducer(encoded[None], torch.tensor([tokens], dtype=torch.int64))
    logits = joint(states[:, None], prefixes)
    classes, jumps = (
        x.log_softmax(-1).tolist() for x in logits.tensor_split([joint.blank + 1], -1)
    )

    def go_on(frame, frames, score, by_blank):
        if frame >= len(encoded):
            if len(frames) == len(tokens) and (
                as_in_search or (by_blank and frame == len(encoded))
            ):
                yield frames, score
            return
        place = len(frames)
        for duration, cost in list(zip(joint.durations, jumps[frame][place], strict=True)) or [
            (0, 0)
        ]:
            if duration or as_in_search or not joint.durations:
                blank = classes[frame][place][-1] + cost
                yield from go_on(frame + max(duration, 1), frames, score + blank, True)
            if place < len(tokens):
                token = classes[frame][place][tokens[place]] + cost
                yield from go_on(frame + duration, [*frames, frame], score + token, False)

    return go_on(0, [], 0.0, False)


def arpa_score(text, words):
    """The base-10 log-probability of a sentence, by the definition of backing off."""
    rows = [line.split("\t") for line in text.splitlines() if "\t" in line]
    table = {tuple(r[1].split()): (float(r[0]), float(r[2]) if r[2:] else 0.0) for r in rows}

    def after(context, word):
        if (*context, word) in table:
            return table[(*context, word)][0]
        return table.get(context, (0, 0))[1] + after(context[1:], word)

    words = ["<s>", *(word if (word,) in table else "<unk>" for word in words), "</s>"]
    return sum(after(tuple(words[:place]), words[place]) for place in range(1, len(words)))


def viterbi(transducer, encoded, tokens):
    """The best path through `tokens`, node by node, from all the joint's logits."""
    joint, count = transducer.joint, len(encoded)
    [states], [prefixes] = transducer(encoded[None], torch.tensor([tokens]))
    logits = joint(states[:, None], prefixes).tensor_split([joint.blank + 1], -1)
    classes, durations = (x.log_softmax(-1).tolist() for x in logits)
    best = {(0, 0): (0.0, [])}  # by frame and prefix: the score, and each token's frame
    for t in range(count):
        for u in range(len(tokens) + 1):
            score, frames = best[t, u]
            jumps = [*zip(joint.durations, durations[t][u], strict=True)]
            arcs = [(t + d, u, classes[t][u][-1] + x) for d, x in jumps or [(1, 0)] if d]
            for d, x in (jumps or [(0, 0)]) if u < len(tokens) else []:
                if t + d < count:
                    arcs.append((t + d, u + 1, classes[t][u][tokens[u]] + x))
            for to_t, to_u, x in arcs:
                path = score + x, frames + [t] * (to_u - u)
                best[to_t, to_u] = max(path, best.get((to_t, to_u), path))
    score, frames = best[count, len(tokens)]
    log_probs = [classes[t][u][tokens[u]] for u, t in enumerate(frames)]
    return Hypothesis(tokens, frames, log_probs, score)
