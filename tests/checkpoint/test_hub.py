import json
import os
import subprocess
import sys

import pytest

from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import write_model_file
from tests.checkpoint.hub_server import serve
from tests.checkpoint.transformers_files import write_parakeet
from tests.helpers import assert_refused, run_process

# One process for many models, since each process takes seconds to import torch.
OPEN_EACH = """
import sys, asrkit.checkpoint.hub, asrkit.cli.main
asrkit.checkpoint.hub.TIMEOUT_SECONDS = 2
_, speech, *models = sys.argv
for model in models:
    sys.argv = ["asrkit", "transcribe", model, speech]
    print("exit", asrkit.cli.main.main(), file=sys.stderr)
"""


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    write_parakeet(folder := tmp_path_factory.mktemp("parakeet"), "CTC", max_shard_size="60KB")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    files |= {"README.md": b"---\nlicense: mit\n---\n", "model.onnx": b"another library's"}
    config = json.loads(files["config.json"])
    last_shard = max(name for name in files if name.endswith(".safetensors"))
    write_parakeet(whole := tmp_path_factory.mktemp("whole"), "CTC")
    tried = {path.name: path.read_bytes() for path in whole.iterdir()}
    write_model_file(load_bundle(whole), own := whole / "own")
    return {
        "nvidia/parakeet-ctc-0.6b": tried | {"parakeet-ctc-0.6b.nemo": b"not taken"},
        "acme/onnx": {
            "config.json": b'{"model_type": "nemo-conformer-ctc"}',
            "model.safetensors": own.read_bytes(),
        },
        "acme/parakeet": files,
        "acme/gated": files,
        "acme/whisper": {"config.json": b'{"model_type": "whisper"}', "model.safetensors": b"x"},
        "acme/odd": files | {"config.json": json.dumps(config | {"adapters": 1}).encode()},
        "acme/partial": {name: files[name] for name in files if name != last_shard},
        "acme/empty": {"notes.txt": b"nothing"},
    }


@pytest.fixture
def hub(repositories, tmp_path):
    with serve(repositories, tmp_path / "hf") as served:
        yield served


def test_ranks_fetch_once_and_a_cached_model_asks_no_server(hub, repositories, speech):
    variables, requests = hub
    arguments = "transcribe", "acme/parakeet", speech, "trainer.accelerator=cpu"
    first = run_process(*arguments, "trainer.devices=2", **variables)
    assert first.returncode == 0, first.stderr
    fetched = [path.rpartition("/")[2] for how, path in requests if how == "GET" and "/res" in path]
    assert len(fetched) == len(set(fetched))
    assert {name for name in repositories["acme/parakeet"] if "safetensors" in name} < set(fetched)
    assert "model.onnx" not in fetched
    requests.clear()
    assert run_process(*arguments, **variables).stdout == first.stdout != ""
    assert not requests


def test_the_format_that_is_taken_among_several(hub):
    code = "import asrkit, sys; print(*(asrkit.load(x).bundle.base for x in sys.argv[1:]))"
    command = [sys.executable, "-c", code, "nvidia/parakeet-ctc-0.6b", "acme/onnx"]
    output = subprocess.check_output(command, env=os.environ | hub[0], text=True)
    assert "'nvidia/parakeet-ctc-0.6b', license='cc-by-4.0'" in output
    assert "'acme/onnx'" in output


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(hub, speech, tmp_path):
    (tmp_path / "file").touch()
    variables = hub[0] | {"HF_HOME": str(tmp_path / "file")}
    result = run_process("transcribe", "acme/parakeet", speech, **variables)
    assert_refused(result, "cache cannot be written", "HF_HOME")


def test_each_refusal_is_one_message_and_comes_before_the_weights(hub, speech):
    variables, requests = hub
    causes = {
        "acme/gated": "is gated",
        "acme/silent": "timed out",
        "acme/absent": "no such Hugging Face repository",
        "acme/whisper": "model_type is whisper",
        "acme/odd": "adapters is 1",
        "acme/partial": "a shard that",
        "acme/empty": "holds no .nemo file",
    }
    command = [sys.executable, "-c", OPEN_EACH, speech, *causes]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    *outputs, rest = result.stderr.split("exit 2\n")
    assert not rest
    for (model, cause), output in zip(causes.items(), outputs, strict=True):
        assert_refused(subprocess.CompletedProcess(model, 2, result.stdout, output), model, cause)
    assert not any(path.endswith(".safetensors") for _, path in requests)
