"""The model card of an export, which credits the published model that it came from."""

import yaml

from asrkit import __version__
from asrkit.checkpoint.model_file import ModelBundle


def model_card(bundle: ModelBundle, library: str, usage: str) -> str:
    """With Hugging Face's metadata in front. `usage` is Python that runs the export."""
    metadata: dict[str, object] = {
        "library_name": library,
        "pipeline_tag": "automatic-speech-recognition",
        "tags": ["asrkit"],
    }
    model, base = bundle.model, bundle.base
    heads = [head_kind(bundle) if head == "transducer" else "CTC" for head in model.heads]
    size = sum(parameter.numel() for parameter in model.parameters())
    paragraphs = [
        f"# {' and '.join(heads)} speech recogniser",
        f"It has {size / 1e6:.1f} M parameters and {len(bundle.tokenizer):,} tokens, and takes one "
        f"channel of audio at {model.sample_rate} Hz. asrkit {__version__} exported it.",
    ]
    if base is not None:
        metadata["base_model"] = base.name
        change = "fine-tuned" if bundle.step else "derived"
        paragraphs.append(f"It was {change} from {as_code(base.name)}.")
        if base.license is None:
            paragraphs.append("That model's licence was not recorded. Look it up before sharing.")
        elif base.license == "other":  # Hugging Face's word for any that it does not list
            metadata["license"] = base.license
            paragraphs.append("That model has a licence of its own. Read its card before sharing.")
        else:
            metadata["license"] = base.license
            paragraphs.append(f"That model's licence is {as_code(base.license)}.")
    paragraphs.append(f"In this folder:\n\n```python\n{usage.strip()}\n```")
    return f"---\n{yaml.safe_dump(metadata)}---\n\n" + "\n\n".join(paragraphs) + "\n"


def head_kind(bundle: ModelBundle) -> str:
    """Of the default head: CTC, RNN-T or TDT."""
    transducer = bundle.model.transducer
    return "CTC" if transducer is None else "TDT" if transducer.joint.durations else "RNN-T"


def as_code(text: str) -> str:
    """So that nothing in it is read as Markdown or HTML."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
