"""Transformers' `ModelFormat`: a folder with its weights in one safetensors file or in shards."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from asrkit.checkpoint.build import model_with_weights
from asrkit.checkpoint.card import CARD, base_in_folder, card_languages
from asrkit.checkpoint.foreign_config import FETCH_AGAIN, Section, damaged
from asrkit.checkpoint.hub import Repository
from asrkit.checkpoint.model_file import BEST_MODEL, LAST_MODEL, ModelBundle
from asrkit.checkpoint.nemo.weights import translate_weights
from asrkit.checkpoint.tensor_file import read_tensors
from asrkit.checkpoint.transformers import canary
from asrkit.checkpoint.transformers.config import CANARY, model_type, translate
from asrkit.checkpoint.transformers.tokenizer import translate_tokenizer
from asrkit.checkpoint.transformers.weights import transformers_name
from asrkit.errors import UserError
from asrkit.text.sentencepiece import SentencePieceTokenizer

CONFIG, TOKENIZER = "config.json", "tokenizer.json"
PROCESSOR, PREPROCESSOR = "processor_config.json", "preprocessor_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
LARGEST_JSON = 64 * 2**20


class Files:
    """The files of a folder or a hub repository. `path` may have to download one."""

    def __init__(self, names: Collection[str], path: Callable[[str], Path]) -> None:
        self.names, self.path = names, path

    def require(self, name: str, what: str) -> None:
        if name not in self.names:
            raise UserError(f"{name}, {what}, is missing. {FETCH_AGAIN}")

    def json(self, name: str, what: str) -> Section:
        self.require(name, what)
        if (path := self.path(name)).stat().st_size > LARGEST_JSON:
            raise UserError(f"{name} is over {LARGEST_JSON // 2**20} MiB, which no model's is.")
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise damaged(f"{name} is not JSON", error) from error
        if not isinstance(values, dict):
            raise UserError(f"{name} is not a JSON object. {FETCH_AGAIN}")
        return Section(values, "")

    def describe(self) -> tuple[dict[str, Any], SentencePieceTokenizer, list[str]]:
        """The config, the tokenizer and the weights' files: all that can be checked unfetched."""
        if model_type(model := self.json(CONFIG, "its config")) == CANARY:
            tokenizer = self.tokenizer(canary.vocabulary_size(model), prompted=True)
            languages = card_languages(self.path(CARD)) if CARD in self.names else []
            config = canary.translate(model, self.feature_extractor(), tokenizer, languages)
        else:
            config, size = translate(model, self.feature_extractor())
            tokenizer = self.tokenizer(size, prompted=False)
        return config, tokenizer, self.shards()

    def tokenizer(self, size: int, *, prompted: bool) -> SentencePieceTokenizer:
        stored = self.json(TOKENIZER, "its tokenizer")
        try:
            return translate_tokenizer(stored, size, prompted=prompted)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise damaged(f"{TOKENIZER} does not describe a tokenizer", error) from error

    def feature_extractor(self) -> Section:
        if PROCESSOR in self.names:
            processor = self.json(PROCESSOR, "its processor's config")
            if processor.get("feature_extractor"):
                return processor.section("feature_extractor")
        return self.json(PREPROCESSOR, f"which has its features' settings if {PROCESSOR} does not")

    def shards(self) -> list[str]:
        pickled = sorted(name for name in self.names if name.startswith("pytorch_model"))
        if pickled and WEIGHTS not in self.names and INDEX not in self.names:
            raise UserError(
                f"its weights are in {pickled[0]}, and asrkit reads only {WEIGHTS}. Load the model "
                "in Transformers, and write it again with save_pretrained."
            )
        if WEIGHTS in self.names or INDEX not in self.names:
            self.require(WEIGHTS, "its weights")
            return [WEIGHTS]
        places = self.json(INDEX, "its shards' index").section("weight_map").values
        shards = sorted(set(map(str, places.values())))
        for shard in shards:
            self.require(shard, f"a shard that {INDEX} lists")
        return shards


def recognizes(path: Path) -> bool:
    return (path / CONFIG).is_file()


def fetch(repository: Repository) -> Path | None:
    if CONFIG not in repository.files or repository.files & {BEST_MODEL, LAST_MODEL}:
        return None
    files = Files(repository.files, repository.fetch)
    kind = files.json(CONFIG, "its config").get("model_type")
    if kind is None or str(kind).startswith("nemo-conformer"):  # as an ONNX export has it
        return None
    if repository.snapshot:  # nothing will be downloaded, and `load` checks the rest
        files.feature_extractor()
        files.require(TOKENIZER, "its tokenizer")
    else:
        files.describe()
    for shard in files.shards():
        repository.fetch(shard)
    return repository.fetch(CONFIG).parent


def load(path: Path, *, trust_code: bool) -> ModelBundle:
    files = Files({file.name for file in path.iterdir() if file.is_file()}, path.joinpath)
    try:
        config, tokenizer, shards = files.describe()
        stored = {key: x for shard in shards for key, x in read_shard(path / shard).items()}
        if is_canary := "prompt" in config:
            weights = canary.weights_of(stored, config, len(tokenizer))
        else:
            weights = translate_weights(stored, config, len(tokenizer), transformers_name)
        model = model_with_weights(config, len(tokenizer), weights, trust_code=False)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except ValueError as error:
        raise damaged(f"{path}: its weights disagree with its {CONFIG}", error) from error
    file = path / (WEIGHTS if shards == [WEIGHTS] else INDEX)
    longest = canary.LONGEST_UTTERANCE if is_canary else None
    return ModelBundle(
        model.eval(), tokenizer, config, longest, base=base_in_folder(path), path=file
    )


def read_shard(path: Path) -> dict[str, Tensor]:
    try:
        return read_tensors(path)
    except safetensors.SafetensorError as error:
        raise damaged(f"{path.name} is truncated or damaged", error) from error
