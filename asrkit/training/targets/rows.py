"""What loading and batch planning need to know of each row's prompt and language."""

from typing import Any

import numpy as np

from asrkit.text.aggregate import AggregateTokenizer
from asrkit.text.prompts.fields import Fields
from asrkit.text.prompts.prompter import Prompter
from asrkit.text.tokenizer import Tokenizer
from asrkit.training.corpora import Corpora


def target_tokens(tokenizer: Tokenizer, prompter: Prompter, text: str, fields: Fields) -> list[int]:
    return tokenizer.encode_known(text, prompter.language(fields))


def task_columns(corpora: Corpora, tokenizer: Tokenizer, prompter: Prompter) -> dict[str, Any]:
    """The `tasks` and `prompt_lengths` of `Epochs`, for a model to which they matter."""
    if not (prompter.format or isinstance(tokenizer, AggregateTokenizer)):
        return {}
    tasks = np.concatenate(corpora.tasks.of_rows)
    prompts = prompter.prompts(row.fields for row in corpora.tasks.first_rows)
    lengths = np.array([len(prompt.tokens) for prompt in prompts], np.float32)
    return {"tasks": tasks, "prompt_lengths": lengths[tasks] if prompts else None}
