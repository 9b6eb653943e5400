"""Greedy searches of one utterance whose encoder states come a few at a time."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from asrkit.decoding.greedy import best_arcs, non_blank_log_probs
from asrkit.limits import MAX_SYMBOLS_PER_STEP
from asrkit.nn.heads import Transducer
from asrkit.types import Hypothesis, Padded


class GreedyStream:
    """`found` is the hypothesis so far. A subclass implements `search`."""

    def __init__(self) -> None:
        self.found = Hypothesis([], [], [], 0.0)
        self.frames = 0  # how many it has searched

    def add(self, states: Tensor) -> None:
        """Search the next encoder states, (frames, dim)."""
        self.found = replace(self.found, score=self.found.score + self.search(states))
        self.frames += len(states)

    def search(self, states: Tensor) -> float:
        """Emit the tokens of `states`, and return what they add to the score."""
        raise NotImplementedError

    def emit(self, token: int, frame: int, log_prob: float) -> None:
        self.found.tokens.append(token)
        self.found.frames.append(frame)
        self.found.log_probs.append(log_prob)


class CtcStream(GreedyStream):
    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head, self.previous = head, -1

    def search(self, states: Tensor) -> float:
        [log_probs] = self.head(Padded.stack([states])).values
        best, classes = (x.tolist() for x in log_probs.max(-1))
        for place, token in enumerate(classes):
            if token not in (self.previous, log_probs.shape[1] - 1):
                log_prob = non_blank_log_probs(log_probs[place], -1)[token]
                self.emit(token, self.frames + place, float(log_prob))
            self.previous = token
        return sum(best)


class TransducerStream(GreedyStream):
    def __init__(self, transducer: Transducer) -> None:
        super().__init__()
        self.transducer, joint = transducer, transducer.joint
        device = joint.output.weight.device
        self.durations = torch.tensor(joint.durations, dtype=torch.int64, device=device)
        self.predicted, self.state = transducer.step(torch.tensor([joint.blank], device=device))
        self.frame = self.on_frame = 0  # a TDT's next frame may lie in a later chunk

    def search(self, states: Tensor) -> float:
        joint, score = self.transducer.joint, 0.0
        states = joint.project_encoder(states)
        while (place := self.frame - self.frames) < len(states):
            logits = joint(states[place], self.predicted)
            token, jump, arc_score = best_arcs(joint, logits, self.durations)
            if emits := int(token) != joint.blank:
                log_prob = non_blank_log_probs(logits, joint.blank).max()
                self.emit(int(token), self.frame, float(log_prob))
                self.predicted, self.state = self.transducer.step(token, self.state)
            moves = max(int(jump), not emits or self.on_frame + 1 == MAX_SYMBOLS_PER_STEP)
            self.frame, self.on_frame = self.frame + moves, 0 if moves else self.on_frame + 1
            score += float(arc_score)
        return score
