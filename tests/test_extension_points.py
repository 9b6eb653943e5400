"""A new head takes only new files. A tokenizer or a model format takes an entry in a list too."""

import ast
import pickle
import shutil
from collections import Counter
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import torch

import asrkit
from asrkit.checkpoint import load
from asrkit.checkpoint.build import build_model
from asrkit.checkpoint.model_file import ModelBundle, write_model_file
from asrkit.checkpoint.vocabulary import weights_for
from asrkit.heads import HEADS
from asrkit.text.tokenizer import TOKENIZERS
from tests.export_models import noises, random_bundle, stored, tokenizer_of
from tests.helpers import ROOT, assert_refused, metrics, read_rows, run_process
from tests.toy_head.toy import Toy

PACKAGE = ROOT / "asrkit"
# Other libraries' formats have a fixed set of heads, so their importers and exporters name them.
MAY_NAME_A_HEAD = (
    *("heads/", "export/"),
    *("checkpoint/nemo/", "checkpoint/transformers/", "checkpoint/obstacles.py"),
)
OWNERS = ("self", "block")  # a conformer block's `attention` is no head


def lines_that_name_a_head(source):
    """As a string or a dotted key, as another object's attribute, or by importing its module."""
    modules = {kind.__module__ for kind in HEADS.values()}
    lines = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Constant(str(text)) if " " not in text and HEADS.keys() & text.split("."):
                lines.add(node.lineno)
            case ast.Attribute(owner, name) if name in HEADS and ast.unparse(owner) not in OWNERS:
                lines.add(node.lineno)
            case ast.ImportFrom(module, names) if modules & {
                module,
                *(f"{module}.{alias.name}" for alias in names),
            }:
                lines.add(node.lineno)
    return sorted(lines)


@pytest.mark.parametrize(
    "line",
    [
        "a = name == 'ctc'",
        "a = model.transducer is None",
        "a = key.startswith('model.transducer')",
        "from asrkit.heads.ctc import Ctc",
        "from asrkit.heads import transducer",
    ],
)
def test_each_way_to_name_a_head_is_found(line):
    assert lines_that_name_a_head(f"from asrkit.losses.ctc import ctc_loss\n{line}") == [2]


def test_only_heads_importers_and_exporters_name_a_head():
    files = [path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py")]
    checked = [name for name in files if not name.startswith(MAY_NAME_A_HEAD)]
    assert {"inference/recognizer.py", "training/objective.py", "config/rules.py"} < set(checked)
    found = {name: lines_that_name_a_head((PACKAGE / name).read_text()) for name in checked}
    assert {name: lines for name, lines in found.items() if lines} == {}


def test_two_new_files_add_a_head_that_trains(train_arguments, tmp_path):
    tree, toy = tmp_path / "checkout", ROOT / "tests/toy_head"
    for folder, new_file in (("asrkit", "toy.py"), ("configs", "toy.yaml")):
        shutil.copytree(ROOT / folder, tree / folder)
        shutil.copy(toy / new_file, tree / folder / "heads")
    # These are the arguments for a model without a transducer. The toy joins its CTC head.
    arguments = ["heads=toy" if x == "heads=ctc" else x for x in train_arguments("heads=ctc")]
    result = run_process(*arguments, "loss.toy_weight=0.4", cwd=tree, fresh=True)
    assert result.returncode == 0, result.stderr
    *_, last = metrics(tmp_path / "run")
    total, ctc, own = (float(last[f"train/{x}"]) for x in ("loss", "ctc_loss", "toy_loss"))
    assert total == pytest.approx(0.3 * ctc + 0.4 * own, rel=1e-4)
    assert last["val/dev/toy_wer"]


def test_fine_tuning_adds_a_third_head(cli, speech, tmp_path, monkeypatch):
    model, run = stored(random_bundle("ctc"), tmp_path), tmp_path / "run"
    monkeypatch.setitem(HEADS, "toy", Toy)
    result = cli(
        *("finetune", model, f"data.train={speech}", f"data.val={speech}", f"run_dir={run}"),
        *("finetune.add_head=toy", "+loss.toy_weight=0.5", "vocabulary=extend"),
        *("trainer.max_steps=1", "data.num_workers=0", "data.batch_duration=12"),
    )
    assert result.returncode == 0, result.stderr
    assert load.load_bundle(run / "last.safetensors").model.heads == ["ctc", "toy"]
    assert float(metrics(run)[-1]["train/toy_loss"]) > 0


@pytest.fixture
def three_heads(monkeypatch):
    """A hybrid with a toy head too, which has the CTC head's weights and so must give its text."""
    hybrid = random_bundle()
    monkeypatch.setitem(HEADS, "toy", Toy)
    config = hybrid.config | {"toy": Toy.new_section(hybrid.model.width)}
    model = build_model(config, len(hybrid.tokenizer), trust_code=False).eval()
    toy = hybrid.model.ctc.output.state_dict(prefix="toy.")
    model.load_state_dict(hybrid.model.state_dict() | toy)
    return replace(hybrid, model=model, config=config)


def test_a_third_head_is_stored_averaged_and_decoded(cli, three_heads, speech, tmp_path):
    model, mean = stored(three_heads, tmp_path), tmp_path / "mean.safetensors"
    assert cli("average", model, model, "-o", mean).returncode == 0
    clip = read_rows(speech)[0]["audio_filepath"]
    text = {head: cli("transcribe", mean, clip, f"decoding.head={head}").stdout for head in HEADS}
    assert text["toy"] == text["ctc"] != text["transducer"]
    assert_refused(cli("align", mean, speech, "decoding.head=toy"), "toy head cannot align")
    assert asrkit.load(mean, head="toy", device="cpu", precision="int8").transcribe(clip)[0].text


def test_a_third_head_follows_a_new_vocabulary(three_heads):
    weights = weights_for(three_heads, tokenizer := tokenizer_of("bpe", "replace"))
    assert len(weights["toy.bias"]) == len(tokenizer) + 1 != len(three_heads.tokenizer) + 1
    assert torch.equal(weights["toy.weight"], weights["ctc.output.weight"])


@pytest.mark.parametrize("kind", ["onnx", "transformers", "nemo"])
def test_no_format_takes_a_third_head_for_another(cli, three_heads, tmp_path, kind):
    model = stored(three_heads, tmp_path)
    result = cli("export", model, tmp_path / "out", "--format", kind, "decoding.head=toy")
    assert_refused(result, "writes no toy head")


def test_an_export_says_that_it_leaves_a_third_head_out(cli, three_heads, tmp_path):
    result = cli("export", stored(three_heads, tmp_path), tmp_path / "out.nemo")
    assert "no room for the toy head" in result.stderr
    assert load.load_bundle(tmp_path / "out.nemo").model.heads == ["transducer", "ctc"]


class Letters:
    """A `Tokenizer` with a token for each character, and nothing of SentencePiece."""

    kind, unknown_id, unknown_ids, has_alternatives = "letters", 0, (0,), False

    def __init__(self, serialized):
        self.serialized, self.pieces = serialized, ["?", " ", *serialized.decode()]

    def __len__(self):
        return len(self.pieces)

    def encode(self, text, language=None):
        return [0 if self.lacks(c) else self.pieces.index(c) for c in text]

    def encode_known(self, text, language=None):
        return [token for token in self.encode(text) if token]

    def encode_word(self, word, *, is_first, language=None):
        return self.encode_known(word if is_first else f" {word}") or [1]

    def is_space(self, token):
        return token == 1

    def decode(self, tokens):
        return " ".join(word for word, _ in self.words(tokens))

    def words(self, tokens):
        runs = groupby(range(len(tokens)), lambda place: self.is_space(tokens[place]))
        words = ([*places] for is_space, places in runs if not is_space)
        spans = [slice(places[0], places[-1] + 1) for places in words]
        return [("".join(self.pieces[token] for token in tokens[span]), span) for span in spans]

    def unknown_characters(self, text, language=None):
        return Counter(filter(self.lacks, text))

    def lacks(self, character, language=None):
        return character not in self.pieces[1:]


def test_another_tokenizer_serves_every_command(cli, speech, tmp_path, monkeypatch):
    letters = Letters(b"abcdefghijklmnopqrstuvwxyz")
    model = stored(random_bundle(tokenizer=letters), tmp_path)
    assert_refused(cli("transcribe", model, speech), "unknown kind 'letters'")
    monkeypatch.setitem(TOKENIZERS, "letters", Letters)
    assert load.load_bundle(model).tokenizer.pieces == letters.pieces
    (phrases := tmp_path / "phrases.txt").write_text("lights on\n")
    texts = cli("transcribe", model, speech, "decoding.head=ctc", f"decoding.boost={phrases}")
    assert set() < set(texts.stdout) - {"\n"} <= set(letters.pieces)
    aligned = tmp_path / "aligned.jsonl"
    assert cli("align", model, speech, "-o", aligned, "decoding.head=transducer").returncode == 0
    words = [[word["word"] for word in row["words"]] for row in read_rows(aligned)]
    assert words == [row["text"].split() for row in read_rows(speech)]
    assert_refused(cli("export", model, tmp_path / "out.nemo"), "SentencePiece", "letters")


class Pickled:
    """A `ModelFormat`."""

    def recognizes(self, path):
        return path.suffix == ".pickle"

    def fetch(self, repository):
        return None

    def load(self, path, *, trust_code):
        return ModelBundle.unpack(*pickle.loads(path.read_bytes()), path, trust_code=trust_code)


def test_another_format_is_a_model_like_any_other(tmp_path, monkeypatch):
    bundle, own = random_bundle(), tmp_path / "model.safetensors"
    write_model_file(bundle, own)
    (other := tmp_path / "model.pickle").write_bytes(pickle.dumps(bundle.pack()))
    with pytest.raises(asrkit.UserError, match="not asrkit's"):
        asrkit.load(other)
    monkeypatch.setattr(load, "FORMATS", [Pickled(), *load.FORMATS])
    audio = np.concatenate(noises())
    first, second = (asrkit.load(x).transcribe(audio, sample_rate=16000) for x in (own, other))
    assert first == second
    assert first[0].words
