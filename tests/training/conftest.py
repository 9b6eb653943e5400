import pytest

from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import BaseModel, ModelBundle, write_model_file
from asrkit.text.sentencepiece import SentencePieceTokenizer
from tests.helpers import MICRO, MICRO_TRANSDUCER, micro_model, model_config, read_rows, write_rows


@pytest.fixture(scope="session")
def pretrained(speech, tmp_path_factory):
    tokenizer = SentencePieceTokenizer.train(
        [row["text"] for row in read_rows(speech)], kind="bpe", size=40
    )
    config = model_config(*MICRO, *MICRO_TRANSDUCER)
    path = tmp_path_factory.mktemp("pretrained") / "modèle (1).safetensors"
    base = BaseModel("someone/micro", "cc-by-4.0")
    write_model_file(
        ModelBundle(micro_model(vocabulary_size=40), tokenizer, config, base=base), path
    )
    return path


@pytest.fixture
def new_letter(speech, tmp_path):
    """Keys that extend the vocabulary."""
    rows = [row | {"text": f"{row['text']} ж"} for row in read_rows(speech)]
    return "vocabulary=extend", f"data.train={write_rows(tmp_path / 'new.jsonl', rows)}"


@pytest.fixture
def arguments(pretrained, speech, tmp_path):
    def make(*keys, model=pretrained, data=speech):
        places = f"data.train={data}", f"data.val={speech}", f"run_dir={tmp_path / 'run'}"
        small = "data.batch_duration=12", "data.num_workers=0", "trainer.accelerator=cpu"
        backend = (
            [] if "ctc" in model.name and "add_head" not in str(keys) else ["loss.backend=torch"]
        )
        return ["finetune", model, *places, *small, *backend, "trainer.max_steps=4", *keys]

    return make


@pytest.fixture
def finetune(cli, arguments, tmp_path):
    def run(*keys, **options):
        result = cli(*arguments(*keys, **options))
        assert result.returncode == 0, result.stderr
        return load_bundle(tmp_path / "run/last.safetensors")

    return run


@pytest.fixture
def keys(train_arguments):
    """The overrides for `asrkit.train` that make the same run as the fixture `train`."""
    return lambda *overrides: train_arguments(*overrides)[1:]
