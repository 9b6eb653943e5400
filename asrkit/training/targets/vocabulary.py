"""The tokenizer and the prompts that a run's rows need, and the model's config for them."""

from typing import Any, NamedTuple

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.data.records import Utterance
from asrkit.errors import UserError
from asrkit.heads import HEADS
from asrkit.text.aggregate import AggregateTokenizer
from asrkit.text.lexicon import Lexicon
from asrkit.text.prompts.prompter import Prompter, prompt_format
from asrkit.text.tokenizer import Tokenizer
from asrkit.training.config import RunConfig
from asrkit.training.corpora import Corpora
from asrkit.training.targets import tasks, tokenizers

USUAL_PROMPT = {"format": "canary2"}  # for a pretrained model that had none


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer
    prompt: dict[str, Any] | None  # the section of the model's config

    def applied_to(self, model: dict[str, Any]) -> dict[str, Any]:
        """The config `model`, for this tokenizer and these prompts."""
        if not isinstance(model, dict):  # building it says so
            return model
        config = {key: x for key, x in model.items() if key != "prompt"}
        for name, kind in HEADS.items():
            if isinstance(config.get(name), dict):
                config[name] = kind.section_for(config[name], self.tokenizer)
        return config | {"prompt": self.prompt} if self.prompt else config


def takes_prompt(model: dict[str, Any]) -> bool:
    return any(kind.takes_prompt and model.get(name) for name, kind in HEADS.items())


def refuse_other_heads(model: Any, remedy: str) -> None:
    """Only CTC sums over pronunciations, and has a search that keeps to a lexicon."""
    unable = [name for name, kind in HEADS.items() if not kind.takes_lexicon]
    if isinstance(model, dict) and (others := [*filter(model.get, unable)]):
        raise UserError(
            f"A lexicon needs a model whose only head is CTC, and this one has the head "
            f"{others[0]}. {remedy}."
        )


def new_vocabulary(config: RunConfig, corpora: Corpora) -> Vocabulary:
    """For a model that is trained from scratch. It takes prompts only if its rows give some."""
    given = config.decoding.prompt_fields
    section = config.model.get("prompt") if isinstance(config.model, dict) else None
    if section is not None and not takes_prompt(config.model):
        raise UserError("model.prompt has no effect without an attention head. Leave it out.")
    if section is not None and not corpora.tasks.need_prompts(given):
        section = None
    if section is None:
        Prompter(None, given)  # refuses the keys
    if config.tokenizer.lexicon is not None:
        refuse_other_heads(config.model, "Add heads=ctc")
    tokenizer = tokenizers.new_tokenizer(config.tokenizer, sample_of(corpora, config), given)
    if section is None:
        return Vocabulary(tokenizer, None)
    return taught(tokenizer, tasks.first_section(section, corpora.tasks, given), config, corpora)


def adapted_vocabulary(
    source: ModelBundle, model: dict[str, Any], config: RunConfig, corpora: Corpora
) -> Vocabulary:
    """For fine-tuning `source` as the config `model`, which may have another head."""
    assert config.finetune is not None
    old, section, given = source.tokenizer, model.get("prompt"), config.decoding.prompt_fields
    if config.vocabulary == "replace" and config.tokenizer.lexicon is not None:
        refuse_other_heads(model, "Fine-tune a CTC model, or leave tokenizer.lexicon out")
        if section:
            raise UserError("A model of phones takes no prompt, and MODEL does. Choose another.")
    elif config.vocabulary != "replace" and isinstance(old, Lexicon):
        refuse_other_heads(model, "Leave finetune.add_head out, or add vocabulary=replace")
    if section is None and takes_prompt(model) and corpora.tasks.need_prompts(given):
        if config.vocabulary != "keep":
            section = tasks.first_section(USUAL_PROMPT, corpora.tasks, given)
        else:
            corpora.tasks.refuse_several(given)
    elif section and config.vocabulary == "replace" and "target_langs" in section:
        section = tasks.first_section({"format": section["format"]}, corpora.tasks, given)
    prompter, rows = Prompter(prompt_format(section, old), given), sample_of(corpora, config, old)
    if config.vocabulary == "keep":
        if section:
            corpora.tasks.check(prompter)
        kept = tokenizers.kept_tokenizer(old, config.finetune, rows, given)
        return Vocabulary(kept, tasks.with_defaults_given(section, corpora.tasks, given))
    if prompter.format:
        corpora.tasks.refuse_missing_fields(prompter.format, given)
    if config.vocabulary == "extend":
        new = tokenizers.extended_tokenizer(old, config.finetune, rows, given)
    else:
        new = tokenizers.new_tokenizer(config.tokenizer, rows, given)
    vocabulary = taught(new, section, config, corpora) if section else Vocabulary(new, None)
    tokenizers.log_changes(old, vocabulary.tokenizer)
    return vocabulary


def sample_of(corpora: Corpora, config: RunConfig, old: Tokenizer | None = None) -> list[Utterance]:
    """For an aggregate tokenizer, with a row of each language, however rare it is."""
    rows = corpora.sample_rows()
    is_aggregate = config.tokenizer.aggregate or isinstance(old, AggregateTokenizer)
    is_whole = len(rows) == sum(map(len, corpora.usable))
    return rows + corpora.tasks.first_rows if is_aggregate and not is_whole else rows


def taught(tokenizer: Tokenizer, section: Any, config: RunConfig, corpora: Corpora) -> Vocabulary:
    given = config.decoding.prompt_fields
    section, pieces = tasks.taught_section(section, tokenizer, corpora.tasks, given)
    tokenizer = tokenizers.with_prompt_pieces(tokenizer, pieces)
    return Vocabulary(tokenizer, tasks.with_defaults_given(section, corpora.tasks, given))


def check_rows(bundle: ModelBundle, config: RunConfig, corpora: Corpora) -> None:
    """Refuse, before the first step, a row whose prompt or language the model cannot take."""
    prompter = bundle.prompter(config.decoding.prompt_fields)
    if prompter.format:
        corpora.tasks.check(prompter)
        corpora.validation_tasks.check(prompter)
        return
    tasks.warn_if_prompts_are_ignored(corpora.sample_rows(most=2000))
    if isinstance(tokenizer := bundle.tokenizer, AggregateTokenizer):
        rows = [*corpora.tasks.first_rows, *corpora.validation_tasks.first_rows]
        tokenizers.texts_by_part(rows, {}, tokenizer, may_add=False)
