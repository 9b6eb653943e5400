"""Small model files that claim much."""

import gzip
import io
import json
import tarfile
import zipfile

import pytest
import torch

from asrkit.checkpoint.card import card_field
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.model_file import ModelBundle
from asrkit.checkpoint.tensor_file import write_tensors
from asrkit.errors import UserError
from asrkit.text.sentencepiece import SentencePieceTokenizer
from tests.checkpoint.nemo_files import NemoFile
from tests.config.test_own_files import ALIASES
from tests.helpers import MICRO, MICRO_TRANSDUCER, micro_model, model_config


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_a_member_that_expands_without_end_is_refused_by_its_header(tmp_path, kind):
    member = tarfile.TarInfo("padding")
    member.type, member.size = kind, 2**32
    (path := tmp_path / "m.nemo").write_bytes(gzip.compress(member.tobuf() + bytes(2**20)))
    with pytest.raises(UserError, match="expands to over 16 MiB"):
        load_bundle(path)


def test_so_is_one_whose_size_is_in_a_pax_header(tmp_path):
    (member := tarfile.TarInfo("padding")).size = 2**50
    (path := tmp_path / "m.nemo").write_bytes(gzip.compress(member.tobuf(tarfile.PAX_FORMAT)))
    with pytest.raises(UserError, match="expands to over"):
        load_bundle(path)


def deflated_zeros():
    """A file of `torch.save` whose 64 MiB take 64 KiB."""
    torch.save({"zeros": torch.zeros(2**24)}, stored := io.BytesIO())
    deflated = io.BytesIO()
    with (
        zipfile.ZipFile(stored) as old,
        zipfile.ZipFile(deflated, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return deflated.getvalue()


def test_a_compressed_checkpoint_is_not_inflated(tmp_path):
    (path := tmp_path / "last.ckpt").write_bytes(deflated_zeros())
    with pytest.raises(UserError, match="not as torch writes it"):
        load_bundle(path)


def test_a_nemo_files_weights_and_features_have_limits(test_data, tmp_path):
    nemo = NemoFile(test_data / "nemo/conformer_ctc.nemo")
    nemo.members["./model_weights.ckpt"] = deflated_zeros()
    with pytest.raises(UserError, match="expands to over"):
        load_bundle(nemo.write(tmp_path / "m.nemo"))
    with pytest.raises(UserError, match="window_stride is 6.25e-05"):  # noqa: RUF043
        load_bundle(nemo.set("preprocessor.window_stride", 1 / 16000).write(tmp_path / "m.nemo"))


@pytest.mark.parametrize(
    ("part", "keys", "cause"),
    [
        ("features", {"hop_seconds": 1 / 16000}, "hop_seconds cannot be"),
        ("features", {"window_seconds": 1e308}, "window_seconds cannot be"),
        ("features", {"hop_seconds": 0.001, "window_seconds": 1}, "64 hops in a window"),
        ("features", {"sample_rate": 100}, "sample_rate cannot be"),
        ("encoder", {"contexts": [[2**63, 0]]}, "contexts cannot be"),
        ("encoder", {"dim": 10**400}, "dim cannot be"),
        ("encoder", {"dropout": 10**400}, "dropout cannot be"),
    ],
)
def test_absurd_numbers_in_a_model_file(tmp_path, part, keys, cause):
    tokenizer = SentencePieceTokenizer.of_characters([" ", "a"])
    model = micro_model(vocabulary_size=len(tokenizer))
    text, tensors = ModelBundle(model, tokenizer, model_config(*MICRO, *MICRO_TRANSDUCER)).pack()
    (header := json.loads(text))["model"][part].update(keys)
    with (path := tmp_path / "m.safetensors").open("wb") as file:
        write_tensors(file, tensors, {"asrkit": json.dumps(header)})
    with pytest.raises(UserError, match=cause):
        load_bundle(path)


def test_a_huge_json_file_is_not_read(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(2**27)
    with pytest.raises(UserError, match="over 64 MiB"):
        load_bundle(tmp_path)


def test_a_card_with_endless_aliases_names_no_licence(tmp_path):
    for rest, licence in (("a: &a 1\nb: *a", "mit"), (ALIASES, None)):
        (card := tmp_path / "README.md").write_text(f"---\nlicense: mit\n{rest}\n---\n")
        assert card_field(card, "license") == licence
