"""Training and fine-tuning with an attention head, prompts and aggregate tokenizers."""

import json
import signal

import pytest
import pytorch_lightning
import torch
import yaml
from lhotse import CutSet, Recording, SupervisionSegment
from lhotse.dataset import SimpleCutSampler
from torch.utils.data import DataLoader

import asrkit
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.tensor_file import read_metadata
from asrkit.checkpoint.vocabulary import piece_keys
from asrkit.data import CutDataset
from tests.distributed.kills import EVERYTHING_ON
from tests.helpers import MICRO, assert_refused, read_rows, write_rows
from tests.processes import Launched, has_reached, logged_steps

ENGLISH = {"source_lang": "en", "target_lang": "en", "pnc": "no"}
GERMAN = {"source_lang": "en", "target_lang": "de", "pnc": "yes"}
SMALL = [*MICRO, "model.attention.layers=1", "model.attention.max_length=24"]


@pytest.fixture
def tasks(speech):
    """Rows in English, and then fewer whose "translation" is in capitals."""
    rows = [{k: x for k, x in row.items() if k != "id"} for row in read_rows(speech)]
    translated = [row | GERMAN | {"text": row["text"].upper()} for row in rows[:5]]
    return [row | ENGLISH for row in rows[:8]] + translated


@pytest.fixture
def keys(tasks, tmp_path):
    def make(*more, rows=tasks, val=None):
        train = write_rows(tmp_path / "train.jsonl", rows)
        val = write_rows(tmp_path / "val.jsonl", val or [rows[0], rows[-1]])
        places = f"data.train={train}", f"data.val={val}", f"run_dir={tmp_path / 'run'}"
        return [*places, "trainer.max_steps=2", *more]

    return make


@pytest.fixture
def built(keys):
    def build(*more, **rows):
        given = [x for x in keys(*more, **rows) if not x.startswith(("run_dir", "trainer"))]
        small = [x for x in SMALL if not x.startswith("trainer")]
        return asrkit.build([*small, "heads=attention_ctc", *given])

    return build


@pytest.fixture
def tune(cli, keys, test_data):
    def run(name, *more, **rows):
        small = "data.num_workers=0", "trainer.accelerator=cpu"
        return cli("finetune", test_data / f"nemo/{name}.nemo", *keys(*small, *more, **rows))

    return run


def first_batch(module, data):
    return module.prompted(next(iter(data.train_dataloader())))


def spelt(bundle, fields):
    return "".join(bundle.tokenizer.pieces[x] for x in bundle.prompter().prompt(fields).tokens)


def test_a_new_model_gets_the_tokens_that_its_rows_need(cli, keys, tmp_path):
    result = cli("train", *SMALL, "heads=attention_ctc", *keys("tokenizer.aggregate=true"))
    assert result.returncode == 0, result.stderr
    assert "8 utterances with source_lang=en target_lang=en pnc=no" in result.stderr
    assert "5 utterances with source_lang=en target_lang=de pnc=yes" in result.stderr
    assert "duplicate id" not in result.stderr
    bundle = load_bundle(tmp_path / "run")
    assert [*bundle.tokenizer.parts] == ["spl_tokens", "en", "de"]
    assert spelt(bundle, GERMAN) == (
        "<|startofcontext|><|startoftranscript|><|emo:undefined|><|en|><|de|><|pnc|><|noitn|>"
        "<|notimestamp|><|nodiarize|>"
    )
    assert spelt(bundle, {}) == spelt(bundle, ENGLISH)
    with pytest.raises(asrkit.UserError, match=r"no token <\|itn\|>"):
        bundle.prompter().prompt({"itn": "yes"})
    with pytest.raises(asrkit.UserError, match="not trained with a decodercontext"):
        bundle.prompter().prompt({"decodercontext": "the"})
    for language in ("English", "en_GB"):
        assert spelt(bundle, {"language": language}) == spelt(bundle, ENGLISH)
    with pytest.raises(asrkit.UserError, match="language is 'fr', and the model has en"):
        bundle.prompter().prompt({"lang": "fr"})
    header = json.loads(read_metadata(tmp_path / "run/last.safetensors")["asrkit"])
    assert header["format_version"] == 2


def test_a_tables_prompt_columns_may_be_spelt_as_its_others(built, tasks, tmp_path):
    lines = [
        f"{row['audio_filepath']},{row['text']},en,de,{n % 2 * 'on'}" for n, row in enumerate(tasks)
    ]
    table = tmp_path / "table.csv"
    table.write_text("\n".join(["Path,Text,Source Lang,Target_Lang,DecoderContext", *lines]))
    module, _ = built(f"data.train={table}", val=[tasks[-1]])
    plain, with_context = (spelt(module.bundle, {"decodercontext": x}) for x in ("", "on"))
    assert "<|en|><|de|>" in plain
    assert with_context == plain.replace("<|startoft", "on<|startoft")


@pytest.mark.parametrize(("source", "target"), [("en", "de"), ("de", "en")])
def test_a_runs_keys_hold_in_its_model(tune, tasks, tmp_path, source, target):
    rows = [x | {"source_lang": source, "target_lang": None, "text": "ei"} for x in tasks[:2]]
    result = tune(
        "canary2_unified", f"decoding.target_lang={target}", "trainer.max_steps=0", rows=rows
    )
    assert result.returncode == 0, result.stderr
    prompt = load_bundle(tmp_path / "run/last.safetensors").prompter().prompt(rows[0])
    assert (prompt.source_lang, prompt.target_lang) == (source, target)


def test_a_plain_decoder_keeps_its_end_when_it_gets_prompts(built, keys, speech, tmp_path):
    plain, _ = built(rows=read_rows(speech))
    plain.save(path := tmp_path / "plain.safetensors")
    module, _ = asrkit.build([*keys()[:2], "vocabulary=extend"], model=path)
    before, after = plain.model.attention, module.model.attention
    assert module.tokenizer.pieces[after.end] == "<|endoftext|>"
    assert after.embedding.weight[after.end].equal(before.embedding.weight[before.end])
    assert after.output_bias[after.end] == before.output_bias[before.end]


def test_without_prompt_fields_it_is_a_plain_recogniser(built, speech):
    module, data = built(rows=read_rows(speech))
    assert "prompt" not in module.bundle.config
    assert not any(piece.startswith("<|") for piece in module.tokenizer.pieces)
    assert module.objective(first_batch(module, data), 1).total.isfinite()


def test_the_earlier_heads_are_written_as_version_1(train, tmp_path):
    assert train("trainer.max_steps=0", "trainer.limit_val_batches=0").returncode == 0
    header = json.loads(read_metadata(tmp_path / "run/last.safetensors")["asrkit"])
    assert (header["format_version"], "tokenizer" in header) == (1, False)
    assert [*header["model"]] == ["features", "augment", "encoder", "transducer", "ctc"]


def test_ctc_learns_only_from_the_rows_that_transcribe(built, tasks):
    module, data = built()
    module.eval()
    mixed, english = (module.prompted(data.planned.dataset[x]) for x in ([0, 1, 8], [0, 1]))
    both, alone = (module.objective(batch, 1).terms for batch in (mixed, english))
    assert both["ctc"].isclose(alone["ctc"], rtol=1e-4)
    assert both["attention"] > 1.2 * alone["attention"]


def test_batches_are_bounded_by_tokens_and_join_only_rows_of_one_task(built):
    module, data = built("data.batch_tokens=120", "data.augment.join_share=1")
    batches = [*map(module.prompted, data.train_dataloader())]
    assert max(map(len, batches)) > 1
    for batch in batches:
        longest = max(
            len(x.tokens) + n for x, n in zip(batch.prompts, batch.tokens.lengths, strict=True)
        )
        assert len(batch) * longest <= 120
        for prompt, text in zip(batch.prompts, batch.texts, strict=True):
            assert text == (text.upper() if prompt.translates else text.lower())


def test_keys_and_tags_give_the_fields_that_rows_lack(built, keys, speech, tmp_path):
    entries = [
        {"type": "nemo", "manifest_filepath": str(speech), "tags": {"target_lang": x}}
        for x in ("en", "de")
    ]
    (mix := tmp_path / "mix.yaml").write_text(yaml.safe_dump({"input_cfg": entries}))
    given = "decoding.source_lang=en", "decoding.pnc=no", "model.prompt.format=canary2"
    module, data = built(f"data.train={mix}", *given, val=[read_rows(speech)[0] | ENGLISH])
    prompts = {x for batch in data.train_dataloader() for x in module.prompted(batch).prompts}
    assert {(x.source_lang, x.target_lang) for x in prompts} == {("en", "en"), ("en", "de")}
    assert "<|nopnc|>" in spelt(module.bundle, {"target_lang": "de"})


def test_a_lhotse_loader_gives_prompts_from_its_supervisions(built, tasks, tmp_path):
    module, _ = built("tokenizer.aggregate=true")
    recording, cuts = Recording.from_file(tasks[0]["audio_filepath"]), []
    for n, (row, fields) in enumerate([(tasks[0], ENGLISH), (tasks[-1], GERMAN)]):
        cut = recording.to_cut().truncate(duration=1.5).with_id(str(n))
        said = SupervisionSegment(str(n), recording.id, 0, 1.5, text=row["text"], language="en")
        cut.supervisions, said.custom = [said], fields
        cuts.append(cut)
    sampler = SimpleCutSampler(CutSet.from_cuts(cuts), max_cuts=2)
    loader, seen = DataLoader(CutDataset(module.tokenizer), sampler=sampler, batch_size=None), []
    module.objective.user_terms["seen"] = (
        0.0,
        lambda _, batch, step: seen.append(batch) or torch.zeros(()),
    )
    module.objective.names.append("seen")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pytorch_lightning.Trainer(max_steps=1, accelerator="cpu", limit_val_batches=0, **quiet).fit(
        module, loader
    )
    assert [prompt.target_lang for prompt in seen[0].prompts] == ["en", "de"]
    cuts[0].supervisions += cuts[1].supervisions
    [reason] = CutDataset(module.tokenizer)[CutSet.from_cuts(cuts[:1])].unreadable.values()
    assert "trim_to_supervisions" in reason
    assert seen[0].tokens.unbind()[1].tolist() == module.tokenizer.encode(tasks[-1]["text"], "de")


@pytest.mark.parametrize(
    ("change", "more", "phrases"),
    [
        ({"target_lang": None}, [], ["train.jsonl:3", "no target_lang", "decoding.target_lang"]),
        ({"pnc": "perhaps"}, [], ["train.jsonl:3", "'perhaps'", "yes or no"]),
        ({}, ["model.prompt.format=canary"], ["train.jsonl:1", "no task"]),
        ({"target_lang": "de|><|en"}, [], ["train.jsonl:3", "no language's code"]),
        ({}, ["model.prompt.format=whisper"], ["'whisper'", "canary2"]),
    ],
)
def test_a_bad_prompt_is_refused_before_the_run_starts(
    cli, keys, tasks, tmp_path, change, more, phrases
):
    tasks[2] |= change
    assert_refused(cli("train", *SMALL, "heads=attention", *keys(*more, rows=tasks)), *phrases)
    assert not (tmp_path / "run/last.ckpt").exists()


def test_validation_may_not_ask_for_what_training_lacks(cli, keys, tasks):
    result = cli("train", *SMALL, "heads=attention", *keys(rows=tasks[:8], val=tasks[7:]))
    assert_refused(result, "val.jsonl:2", "no target_lang 'de'")


def test_a_model_that_takes_no_prompt_refuses_keys_and_warns_of_rows(train, tasks, tmp_path):
    assert_refused(train("decoding.target_lang=de"), "decoding.target_lang", "takes none")
    data = write_rows(tmp_path / "tasks.jsonl", tasks)
    result = train(f"data.train={data}", "trainer.max_steps=0", "trainer.limit_val_batches=0")
    assert result.returncode == 0
    assert f"{data}:9: the row asks for a translation" in result.stderr


@pytest.mark.parametrize("name", ["canary2_aggregate", "canary2_unified"])
def test_extending_adds_a_language_and_keeps_every_old_row(
    cli, tune, test_data, tasks, tmp_path, name
):
    rows = [
        row | {"source_lang": "ml", "target_lang": "ml", "text": "ഒന്ന് രണ്ട്"} for row in tasks[:4]
    ]
    assert_refused(
        tune(name, rows=rows), "train.jsonl:1", "no source_lang 'ml'", "vocabulary=extend"
    )
    result = tune(name, "vocabulary=extend", "trainer.max_steps=0", rows=rows, val=rows[:1])
    assert result.returncode == 0, result.stderr
    old, new = map(
        load_bundle, (test_data / f"nemo/{name}.nemo", tmp_path / "run/last.safetensors")
    )
    assert "<|ml|><|ml|>" in spelt(new, rows[0])
    assert new.tokenizer.decode(new.tokenizer.encode(rows[0]["text"], "ml")) == rows[0]["text"]
    places = [piece_keys(new.tokenizer).index(key) for key in piece_keys(old.tokenizer)]
    before, after = old.model.attention, new.model.attention
    assert after.embedding.weight[places].equal(before.embedding.weight[: len(places)])
    assert new.tokenizer.pieces[after.end] == "<|endoftext|>"
    mixed = tmp_path / "mixed.safetensors"
    assert cli("average", old.path, new.path, "-o", mixed).returncode == 0
    assert load_bundle(mixed).model.attention.embedding.weight.allclose(after.embedding.weight)


def test_lora_on_the_decoder_is_merged_and_leaves_the_rest_frozen(tune, test_data, tasks, tmp_path):
    rows = [row | {"text": "eins" if row["target_lang"] == "de" else "one"} for row in tasks]
    lora = "finetune.lora_rank=2", "finetune.lora_layers=[attention.blocks]", "optim.lr=0.01"
    result = tune("canary2_aggregate", *lora, "finetune.freeze=[attention.embedding]", rows=rows)
    assert result.returncode == 0, result.stderr
    old = load_bundle(test_data / "nemo/canary2_aggregate.nemo").model.state_dict()
    new = load_bundle(tmp_path / "run/last.safetensors").model.state_dict()
    ranks = {name: (new[name] - x).svd().S.gt(1e-5).sum() for name, x in old.items() if x.ndim == 2}
    assert {int(x) for name, x in ranks.items() if name.startswith("attention.blocks")} == {2}
    assert not any(x for name, x in ranks.items() if name.startswith(("encoder", "attention.emb")))


def test_a_decoder_is_added_to_a_model_with_its_prompts(tune, tmp_path):
    result = tune("conformer_ctc", "finetune.add_head=attention")
    assert_refused(result, "train.jsonl:9", "vocabulary=extend")
    result = tune("conformer_ctc", "finetune.add_head=attention", "vocabulary=extend")
    assert result.returncode == 0, result.stderr
    bundle = load_bundle(tmp_path / "run/last.safetensors")
    assert bundle.model.heads == ["attention", "ctc"]
    assert "<|en|><|de|>" in spelt(bundle, GERMAN)


def test_two_ranks_on_uneven_data_resume_to_the_same_bytes(keys, tmp_path):
    """One translation is a whole batch, so a rank's CTC head has steps with nothing to learn."""
    more = [x for x in EVERYTHING_ON if "workers" not in x] + ["data.batch_duration=3"]
    arguments = ["train", *SMALL, "heads=attention_ctc", *keys(*more, "trainer.max_steps=16")]
    with Launched([*arguments, f"run_dir={tmp_path / 'unbroken'}"], tmp_path / "log", 2) as job:
        assert job.codes() == [0, 0], job.output
    with Launched(arguments, tmp_path / "log", 2) as job:
        job.wait_until(has_reached(tmp_path / "run", 5))
        job.signal(signal.SIGKILL)
    assert logged_steps(tmp_path / "run")[-1] < 16
    with Launched(arguments, tmp_path / "log", 2) as job:
        assert job.codes() == [0, 0], job.output
    for name in ("last.safetensors", "best.safetensors"):
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
