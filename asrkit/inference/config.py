"""The keys of `evaluate` and `transcribe` as typed values. See `configs/inference.yaml`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from asrkit.checkpoint.load import load_bundle
from asrkit.inference.hardware import Accelerator, Devices, Precision, autocast_type, one_device
from asrkit.inference.recognizer import Recognizer
from asrkit.settings import CountOrZero, Positive, Range, construct


@dataclass(frozen=True)
class DataConfig:
    batch_duration: Positive
    num_workers: CountOrZero
    allow_commands: bool


@dataclass(frozen=True)
class DecodingConfig:
    head: Literal["transducer", "ctc"] | None
    beam: Annotated[int, Range("1: this release has only greedy search", lambda n: n == 1)]


@dataclass(frozen=True)
class HardwareConfig:
    accelerator: Accelerator
    devices: Devices
    precision: Precision


def configured_recognizer(model: str, config: dict[str, Any], *, trust_code: bool) -> Recognizer:
    def build(data: Any, decoding: Any, trainer: Any) -> Recognizer:
        data = construct(DataConfig, data, "data")
        decoding = construct(DecodingConfig, decoding, "decoding")
        hardware = construct(HardwareConfig, trainer, "trainer")
        device = one_device(hardware.accelerator, hardware.devices)
        return Recognizer(
            load_bundle(model, trust_code=trust_code),
            device,
            decoding.head,
            autocast_type(hardware.precision),
            data.batch_duration,
            data.num_workers,
            show_progress=True,
        )

    return construct(build, config, "")
