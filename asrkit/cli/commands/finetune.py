"""`asrkit finetune`: `asrkit train` with `configs/finetune.yaml`, which holds its help text."""

from asrkit.cli.commands import train
from asrkit.config.overrides import MODEL_KEY, is_override, override_key, quote_path
from asrkit.errors import UserError

FLAGS_WITH_A_VALUE = (
    *("--cfg", "-c", "--package", "-p", "--info", "-i"),
    *("--config-dir", "-cd", "--config-name", "-cn", "--config-path", "-cp"),
)


def main(arguments: list[str]) -> int:
    rewritten, models = [], []
    for previous, word in zip(["", *arguments], arguments, strict=False):
        is_hydras = word.startswith("-") or previous in FLAGS_WITH_A_VALUE or is_override(word)
        if word == "--trust-code":
            rewritten.append("finetune.trust_code=true")
        elif is_hydras or (override_key(word) or "").startswith("hydra/"):
            rewritten.append(word)
        else:
            models.append(word)
    if len(models) > 1:
        raise UserError(f"Give one MODEL, not {' and '.join(models)}. Keys are written KEY=VALUE.")
    return train.main([*(f"{MODEL_KEY}={quote_path(m)}" for m in models), *rewritten], "finetune")
