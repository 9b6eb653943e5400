"""Fine-tuning, on the test data (see CONTRIBUTING.md).

    python -m benchmarks.finetune DATA_FOLDER [load] [frozen]
    python -m benchmarks.finetune DATA_FOLDER lora [--model MODEL] [--keys KEY=VALUE...]

load    peak memory and time to open a .nemo file of 115M parameters, plain and gzipped
frozen  a step with the encoder frozen, beside an ordinary one
lora    memory and disk for three LoRA steps of a published model, which it downloads
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from asrkit.checkpoint.build import build_model
from asrkit.checkpoint.load import load_bundle
from asrkit.checkpoint.nemo.config import Section, translate
from asrkit.training.finetune.freezing import set_modes
from benchmarks.measure import peak_bytes, seconds, table
from benchmarks.processes import cost_of
from benchmarks.step import ENCODERS, batch, hybrid, step
from tests.checkpoint.nemo_files import NemoFile

CPU = torch.device("cpu")
MODEL = "nemo/fastconformer_hybrid.nemo"
LARGE = {"d_model": 512, "n_layers": 17, "n_heads": 8, "subsampling_conv_channels": 256}


def load(data: Path, folder: Path) -> str:
    nemo = NemoFile(data / MODEL)
    nemo.config["encoder"] |= LARGE
    nemo.set("decoder.prednet.pred_hidden", 800).set("joint.jointnet.joint_hidden", 640)
    config, _ = translate(Section(nemo.config, ""))
    model = build_model(config, nemo.config["joint"]["num_classes"], trust_code=False)
    nemo.take_weights_of(model, config)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    load_bundle(data / MODEL)  # so that what it imports is not counted
    rows = [["archive", "MB of weights", "peak extra MB", "ratio", "s"]]
    for name, mode in (("plain", "w"), ("gzipped", "w:gz")):
        path, started = nemo.write(folder / "large.nemo", mode), time.perf_counter()
        peak = peak_bytes(CPU, partial(load_bundle, path))
        figures = f"{size / 1e6:.0f} {peak / 1e6:.0f} {peak / size:.2f}"
        rows.append([name, *figures.split(), f"{time.perf_counter() - started:.1f}"])
    return f"{sum(p.numel() for p in model.parameters()) / 1e6:.0f}M parameters\n{table(rows)}"


def frozen(data: Path) -> str:
    small = {"layers": 16, "dim": 176, "heads": 4}
    builders = {
        "the digits model, 3 x 80": lambda: load_bundle(data / MODEL).model,
        "FastConformer 16 x 176": lambda: hybrid(small),
        "FastConformer 17 x 512": lambda: hybrid(ENCODERS["FastConformer 17 x 512"]),
    }
    rows = [["model", "ms", "ms, frozen", "faster"]]
    for name, build in builders.items():
        jobs = []
        for is_frozen in (False, True):
            model = build().train()
            model.encoder.requires_grad_(not is_frozen)
            set_modes(model)
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            audio, tokens = batch(8, 8, CPU)
            tokens = tokens.with_values(tokens.values % model.transducer.joint.blank)
            optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
            jobs.append(partial(step, model, optimizer, torch.float32, audio, tokens))
        whole, part = seconds(CPU, 3, *jobs)
        rows.append([name, f"{1e3 * whole:.0f}", f"{1e3 * part:.0f}", f"{whole / part:.1f}x"])
    return table(rows)


def lora(data: Path, run_dir: Path, model: str, keys: list[str]) -> str:
    """In batches of 120 s, of which one is validated before and after."""
    size = sum(tensor.nbytes for tensor in load_bundle(model).model.state_dict().values())
    places = f"data.train={data / 'librispeech/speakers-a.jsonl'}", f"run_dir={run_dir}"
    validation = f"data.val={data / 'librispeech/speakers-b.jsonl'}", "trainer.limit_val_batches=1"
    short = "finetune.lora_rank=8", "trainer.max_steps=3", "data.batch_duration=120"
    cost = cost_of("finetune", model, *places, *validation, *short, *keys)
    files = [path.stat() for path in run_dir.rglob("*") if path.is_file()]
    on_disk = sum({file.st_ino: file.st_size for file in files}.values())
    amounts = {"peak memory": cost.peak_bytes, "left on disk": on_disk}
    amounts |= {"written": cost.written_bytes, "the model": size}
    rows = [[name, f"{count / 1e9:.2f}", f"{count / size:.2f}"] for name, count in amounts.items()]
    return f"{table([['', 'GB', 'times the model'], *rows])}\n{cost.cpu_seconds:.0f} CPU seconds"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("parts", nargs="*", default=["load", "frozen"])
    parser.add_argument("--runs", type=Path, help="keeps the runs in this folder")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="for lora")
    parser.add_argument("--keys", nargs="+", default=[], help="for lora")
    options = parser.parse_args()
    data = options.data.absolute()
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "load": lambda: load(data, Path(folder)),
            "frozen": lambda: frozen(data),
            "lora": lambda: lora(
                data, (options.runs or Path(folder)) / "lora", options.model, options.keys
            ),
        }
        if unknown := set(options.parts) - parts.keys():
            parser.error(f"there is no part {unknown.pop()}")
        for part in options.parts:
            print(parts[part](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
