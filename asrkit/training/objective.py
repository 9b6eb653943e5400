"""What training minimises: the transducer loss, the CTC loss, or their weighted sum."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Self

import torch
from torch import Tensor, nn

from asrkit.errors import UserError
from asrkit.losses import transducer_loss
from asrkit.losses.ctc import consistency_loss, ctc_loss, too_short
from asrkit.nn.heads import Transducer
from asrkit.nn.model import SpeechModel
from asrkit.settings import Fraction, NonNegative, Positive, Range, construct
from asrkit.types import Batch, Losses, Padded

Band = Annotated[int, Range("a whole number of states, 2 or more", lambda n: n >= 2)]
USUAL_FOR_TDT = {"sigma": 0.02, "omega": 0.1}


@dataclass(frozen=True)
class Objective:
    ctc_weight: Fraction = 0.3  # in a hybrid; the transducer has the rest
    fastemit: NonNegative = 0.0
    clamp: Positive | None = None
    sigma: NonNegative = 0.0
    omega: Fraction = 0.0  # the chance that a TDT's step ignores its durations
    backend: str = "auto"
    prune: Band | None = None
    intermediate_ctc: Fraction = 0.0
    consistency: NonNegative = 0.0

    @classmethod
    def for_model(cls, section: Any, model: SpeechModel) -> Self:
        """A null sigma or omega is the usual one for this kind of model."""
        is_tdt = model.transducer is not None and model.transducer.joint.durations
        if isinstance(section, dict):
            usual = {key: value if is_tdt else 0.0 for key, value in USUAL_FOR_TDT.items()}
            section = section | {k: v for k, v in usual.items() if section.get(k, 0) is None}
        objective = construct(cls, section, "loss")
        objective.refuse_idle_keys(model)
        return objective

    def refuse_idle_keys(self, model: SpeechModel) -> None:
        parts = set(model.heads)
        if model.transducer is not None and model.transducer.joint.durations:
            parts.add("tdt")
        needs = {"ctc_weight": {"transducer", "ctc"}, "sigma": {"tdt"}, "omega": {"tdt"}}
        needs |= {"intermediate_ctc": {"ctc"}, "consistency": {"ctc"}}
        for key, value in asdict(self).items():
            missing = needs.get(key, {"transducer"}) - parts
            if missing and value != getattr(Objective, key):
                raise UserError(
                    f"loss.{key} has no effect without a {missing.pop()} head. Leave it out."
                )
        if self.prune and "tdt" in parts:
            raise UserError("loss.prune is not offered for a TDT. Leave it out.")
        if self.intermediate_ctc and not yields_its_states(model.encoder):
            raise UserError(
                "loss.intermediate_ctc needs an encoder whose method `states` yields each block's "
                "output. Set it to 0."
            )

    def __call__(self, model: SpeechModel, batch: Batch) -> Losses:
        features, tokens = model.features(batch.audio), batch.tokens
        views = 2 if self.consistency else 1  # each under masks of its own
        if self.consistency:
            features, tokens = features.twice(), tokens.twice()
        if self.intermediate_ctc:
            states = [*model.encoder.states(model.masked(features))]  # type: ignore[operator]
        else:
            states = [model.encoder(model.masked(features))]
        encoded, parts, left_out = states[-1], {}, None
        if model.transducer is not None:
            parts["transducer"] = self.transducer_part(model.transducer, encoded, tokens).sum()
        if model.ctc is not None:
            parts["ctc"] = self.ctc_part(model.ctc, states, tokens)
            left_out = too_short(encoded.lengths[: len(batch)], batch.tokens)
        parts = {head: loss / views for head, loss in parts.items()}
        if len(parts) == 2:
            total = parts["transducer"].lerp(parts["ctc"], self.ctc_weight)
        else:
            [total] = parts.values()
        return Losses(total, parts, left_out)

    def ctc_part(self, head: nn.Module, states: list[Padded], tokens: Padded) -> Tensor:
        loss = ctc_loss(log_probs := head(states[-1]), tokens).sum()
        if self.intermediate_ctc:
            halfway = head(states[(len(states) - 1) // 2])
            loss = loss.lerp(ctc_loss(halfway, tokens).sum(), self.intermediate_ctc)
        if self.consistency:
            loss = loss + self.consistency * consistency_loss(log_probs).sum()
        return loss

    def transducer_part(self, transducer: Transducer, encoded: Padded, tokens: Padded) -> Tensor:
        joint = transducer.joint
        encoder_side, predictor_side = transducer(encoded.values, tokens.values)
        durations = joint.durations
        if self.omega and joint.training and torch.rand((), device="cpu") < self.omega:
            durations = ()
        outputs = joint.blank + 1 + len(durations)
        return transducer_loss(
            encoder_side,
            predictor_side,
            joint.output.weight[:outputs],
            joint.output.bias[:outputs],
            tokens.values,
            encoded.lengths,
            tokens.lengths,
            activation=joint.activation,
            dropout=joint.dropout if joint.training else 0.0,
            fastemit=self.fastemit,
            clamp=self.clamp,
            durations=durations,
            sigma=self.sigma if durations else 0.0,
            prune=self.prune,
            backend=self.backend,
        )


def yields_its_states(encoder: nn.Module) -> bool:
    """Not if a subclass has its own `forward`, which its parent's `states` would go around."""
    owner = next(kind for kind in type(encoder).__mro__ if {"forward", "states"} & {*vars(kind)})
    return "states" in vars(owner)
