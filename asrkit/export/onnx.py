"""The `ExportFormat` of ONNX. Both runtimes compute the features themselves, in one fixed way."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.checkpoint.obstacles import (
    has_usual_filters,
    odd_durations,
    prompt_obstacles,
    tokenizer_kind_obstacles,
)
from asrkit.export import ONNX_ASR, RUNTIMES
from asrkit.nn import LogMel
from asrkit.nn.heads import OWN_PREDICTORS

BLANK = "<blk>"


@dataclass(frozen=True)
class Onnx:
    runtimes: Sequence[str] = tuple(RUNTIMES)
    int8: bool = False
    head_sets = (("transducer", "ctc"), ("transducer",), ("ctc",))

    @property
    def reader(self) -> str:
        return " and ".join(self.runtimes)

    def obstacles(self, bundle: ModelBundle) -> list[str]:
        return [*dict.fromkeys(x for runtime in self.runtimes for x in obstacles(bundle, runtime))]

    def save(self, bundle: ModelBundle, path: Path) -> None:
        from asrkit.export.files import export  # it needs the onnx extra

        export(bundle, path, [*self.runtimes], int8=self.int8)


def obstacles(bundle: ModelBundle, runtime: str) -> list[str]:
    features, transducer = bundle.model.features, bundle.model.transducer
    if type(features) is not LogMel:
        return ["its features are not asrkit's own"]
    usual, mels = LogMel(), features.output_dim
    settings = {
        "sample_rate": (features.sample_rate, usual.sample_rate),
        "hop_seconds": (features.hop / features.sample_rate, usual.hop / usual.sample_rate),
        "window_seconds": (len(features.window) / features.sample_rate, 0.025),
        "preemphasis": (features.preemphasis, usual.preemphasis),
    }
    found = [
        f"features.{key} is {own:g}, not {fixed:g}"
        for key, (own, fixed) in settings.items()
        if own != fixed
    ]
    if not found and not has_usual_filters(features):
        found.append("its window or its mel filters are not the usual ones")
    if runtime == ONNX_ASR and mels not in (80, 128):
        found.append(f"features.mels is {mels}, not 80 or 128")
    if runtime == ONNX_ASR and features.normalize is not True:
        found.append("it does not normalise its features over the utterance")
    if transducer is not None and not isinstance(transducer.predictor, OWN_PREDICTORS):
        found.append("its predictor is not asrkit's own")
    found += (
        odd_durations(bundle.model) + prompt_obstacles(bundle) + tokenizer_kind_obstacles(bundle)
    )
    pieces = bundle.tokenizer.pieces
    if odd := [piece for piece in pieces if piece == BLANK or piece.split() != [piece]]:
        found.append(f"a list of tokens cannot hold its piece {odd[0]!r}")
    return found
