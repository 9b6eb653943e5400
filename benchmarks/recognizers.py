"""asrkit and its peers, each as a function from a batch of 16 kHz clips to their texts.

Each imports only its own library, since `benchmarks.loading` times that too.
"""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

RATE = 16000
Transcribe = Callable[[list[np.ndarray]], list[str]]


def in_asrkit(model: str | Path, precision: str = "32") -> Transcribe:
    import asrkit

    recognizer = asrkit.load(model, device="cpu", precision=precision)
    return lambda clips: [x.text for x in recognizer.transcribe(clips, sample_rate=RATE)]


def fetch_for_transformers(model: str) -> None:
    """asrkit fetches the weights, but not all the configs that Transformers reads."""
    from huggingface_hub import snapshot_download

    if not Path(model).is_dir():
        snapshot_download(model, allow_patterns=["*.json"])


def in_transformers(model: str | Path, dtype: str = "float32") -> Transcribe:
    """From the cache alone, which spares it the look-ups that asrkit does not make."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    [name] = transformers.AutoConfig.from_pretrained(model, local_files_only=True).architectures
    network = getattr(transformers, name).from_pretrained(model, dtype=dtype, local_files_only=True)
    processor = transformers.AutoProcessor.from_pretrained(model, local_files_only=True)

    @torch.inference_mode()
    def transcribe(clips: list[np.ndarray]) -> list[str]:
        with warnings.catch_warnings(action="ignore"):  # of a length limit that does not apply
            found = network.generate(**processor(clips, sampling_rate=RATE).to(network.dtype))
        texts = processor.batch_decode(getattr(found, "sequences", found), skip_special_tokens=True)
        return [" ".join(text.split()) for text in texts]

    return transcribe


def in_onnx_asr(folder: Path, quantization: str | None, kind: str | None = None) -> Transcribe:
    """On as many threads as torch has. `kind` chooses a hybrid's other head."""
    import json

    import onnx_asr
    import onnxruntime
    import torch

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or the idle threads of one of its sessions would take the cores from the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    kind = kind or json.loads((folder / "config.json").read_text())["model_type"]
    model = onnx_asr.load_model(
        kind,
        folder,
        quantization=quantization,
        sess_options=options,
        providers=["CPUExecutionProvider"],
    )
    return lambda clips: model.recognize(clips, sample_rate=RATE)


def read_speech(path: str) -> tuple[list[np.ndarray], list[str]]:
    """The clips and references of DATA, shortest first."""
    from asrkit.data.dataset import SpeechDataset
    from asrkit.data.index import open_corpus

    dataset = SpeechDataset([open_corpus(path)], sample_rate=RATE)
    batch = dataset[np.argsort(dataset.durations, kind="stable").tolist()]
    return [clip.numpy().copy() for clip in batch.audio.unbind()], batch.texts
