"""The keys of `evaluate` and `transcribe` as typed values. See `configs/inference.yaml`."""

from dataclasses import dataclass
from typing import Any

from asrkit.checkpoint.load import load_bundle
from asrkit.config.features import chosen_front_end, refuse_other_front_end, refuse_waveform_keys
from asrkit.data.options import ReadKeys
from asrkit.distributed.collectives import Ranks
from asrkit.distributed.device import Accelerator, device_of_rank
from asrkit.distributed.environment import Devices, Nodes
from asrkit.inference.options import Decoding
from asrkit.inference.precision import InferencePrecision, dtypes_of
from asrkit.inference.recognizer import Recognizer
from asrkit.settings import CountOrZero, Positive, construct


@dataclass(frozen=True)
class DataConfig(ReadKeys):
    batch_duration: Positive
    num_workers: CountOrZero


@dataclass(frozen=True)
class HardwareConfig:
    accelerator: Accelerator
    devices: Devices
    num_nodes: Nodes
    precision: InferencePrecision
    tf32: bool


def configured_recognizer(
    model: str, config: dict[str, Any], ranks: Ranks, *, trust_code: bool, timed: bool = True
) -> Recognizer:
    def build(data: Any, decoding: Any, trainer: Any) -> Recognizer:
        data = construct(DataConfig, data, "data")
        decoding = Decoding.parse(decoding)
        hardware = construct(HardwareConfig, trainer, "trainer")
        device = device_of_rank(hardware.accelerator, hardware.devices, ranks.world)
        autocast, weight_type = dtypes_of(hardware.precision, device)
        bundle = load_bundle(model, trust_code=trust_code)
        refuse_other_front_end(chosen_front_end(config), bundle.config)
        if bundle.model.precomputed:
            refuse_waveform_keys(config["data"])
        return Recognizer(
            bundle,
            device,
            decoding,
            autocast,
            data.batch_duration,
            data.num_workers,
            show_progress=ranks.is_rank_zero,
            ranks=ranks,
            weight_type=weight_type,
            tf32=hardware.tf32,
            timed=timed,
        )

    others = ("scoring", "segment", "model")
    return construct(build, {k: v for k, v in config.items() if k not in others}, "")
