import json

import pytest
import torch

import asrkit
from asrkit.inference.precision import dtypes_of
from asrkit.nn.cpu.int8 import Int8Linear
from asrkit.nn.cpu.products import Bfloat16Linear
from tests.helpers import assert_refused


@pytest.mark.parametrize(
    ("precision", "kind"), [("int8", Int8Linear), ("bf16-true", Bfloat16Linear)]
)
def test_converted_weights_score_as_float32_does(cli, test_data, precision, kind):
    model, data = test_data / "nemo/fastconformer_hybrid.nemo", test_data / "digits/dev"
    keys = ["--json", "trainer.accelerator=cpu"]
    exact, converted = (
        json.loads(cli("evaluate", model, data, *keys, f"trainer.precision={choice}").stdout)["wer"]
        for choice in (32, precision)
    )
    assert converted == pytest.approx(exact, abs=0.007)  # two words
    blocks = asrkit.load(model, device="cpu", precision=precision).model.encoder.blocks
    assert {kind} == {type(part) for part in blocks.modules()} & {kind, torch.nn.Linear}


def test_where_they_cannot_run_they_are_refused(cli, train, test_data):
    model, data = test_data / "nemo/fastconformer_streaming.nemo", test_data / "digits/dev"
    keys = "decoding.stream=true", "trainer.precision=int8", "trainer.accelerator=cpu"
    assert_refused(cli("transcribe", model, data, *keys), "trainer.precision has no effect")
    assert_refused(train("trainer.precision=int8"), "trainer.precision cannot be")
    with pytest.raises(asrkit.UserError, match="float32"):
        asrkit.load(model, device="cpu", precision="int8").stream()
    with pytest.raises(asrkit.UserError, match="bf16-true"):
        asrkit.load(model, precision="int4")
    with pytest.raises(asrkit.UserError, match="only on the CPU"):
        dtypes_of("int8", torch.device("cuda"))
