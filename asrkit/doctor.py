"""Checks of the installation. Each imports late, since any library may be the broken one."""

import importlib
import importlib.metadata
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from asrkit import __version__
from asrkit.errors import first_line

PACKAGES = {  # by pip's name, the module to try
    "torch": "torch",
    "numpy": "numpy",
    "numba": "numba",
    "pytorch-lightning": "pytorch_lightning",
    "lhotse": "lhotse",
    "hydra-core": "hydra",
    "sentencepiece": "sentencepiece",
    "jiwer": "jiwer",
    "safetensors": "safetensors",
    "soundfile": "soundfile",
    "soxr": "soxr",
    "tensorboard": "tensorboard",
}
AUDIO_FORMATS = ("WAV", "FLAC", "MP3", "OPUS", "NIST")


@dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    remedy: str | None = None  # only a fault has one


def findings() -> Iterator[Finding]:
    """Run every check. One that raises is itself a finding."""
    for check in (packages, audio, device, loss):
        try:
            yield from check()
        except Exception as error:  # a broken installation can raise anything
            remedy = "Fix the faults above, or install asrkit into a new virtual environment."
            yield Finding(check.__name__, f"cannot be checked: {first_line(error)}", remedy)


def packages() -> Iterator[Finding]:
    yield Finding("asrkit", __version__)
    system = f"{platform.system()} {platform.machine()}"
    yield Finding("python", f"{platform.python_version()} on {system}")
    for package, module in PACKAGES.items():
        try:
            importlib.import_module(module)
            yield Finding(package, importlib.metadata.version(package))
        except Exception as error:
            remedy = f"pip install --force-reinstall {package}"
            yield Finding(package, f"cannot be imported: {first_line(error)}", remedy)


def audio() -> Iterator[Finding]:
    import soundfile

    known = {*soundfile.available_formats(), *soundfile.available_subtypes()}
    library = f"libsndfile {soundfile.__libsndfile_version__}"
    if missing := [name for name in AUDIO_FORMATS if name not in known]:
        remedy = "pip install --force-reinstall --only-binary :all: soundfile"
        yield Finding("audio", f"{library} cannot read {', '.join(missing)}", remedy)
    else:
        yield Finding("audio", f"{library} reads {', '.join(AUDIO_FORMATS)}")


def device() -> Iterator[Finding]:
    import torch

    from asrkit.distributed.device import find_device

    chosen = find_device()
    if chosen.type == "cuda":
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            memory = f"{gpu.total_memory / 2**30:.0f} GiB"
            yield Finding(
                "device", f"cuda:{index}, {gpu.name}, {memory}, CUDA {torch.version.cuda}"
            )
        return
    state = f"{chosen}, {torch.get_num_threads()} threads"
    if not shutil.which("nvidia-smi"):
        yield Finding("device", state)
        return
    state += "; there is an NVIDIA driver, but torch"
    if torch.version.cuda is None:
        remedy = "To use a GPU, install a CUDA build of torch: pip install --force-reinstall torch"
        yield Finding("device", f"{state} has no CUDA", remedy)
    else:
        remedy = (
            f"Check that nvidia-smi lists a GPU and offers CUDA {torch.version.cuda}, and that "
            "CUDA_VISIBLE_DEVICES does not hide it. On a cluster, ask for a GPU node."
        )
        yield Finding("device", f"{state} sees no GPU", remedy)


def loss() -> Iterator[Finding]:
    import torch

    from asrkit.distributed.device import find_device
    from asrkit.losses import transducer_loss
    from asrkit.losses.transducer.backend import select_backend

    chosen = find_device()
    backend = select_backend(chosen)
    # With all weights zero each of 2 classes is as likely, and 2 frames and 1 token have 2 paths.
    shapes = [(1, 2, 4), (1, 2, 4), (2, 4), (2,)]
    encoded, predicted, weight, bias = (
        torch.zeros(shape, device=chosen, requires_grad=True) for shape in shapes
    )
    targets = torch.tensor([[0]], device=chosen)
    frames, labels = torch.tensor([2]), torch.tensor([1])
    nll = transducer_loss(encoded, predicted, weight, bias, targets, frames, labels)
    nll.backward()
    torch.testing.assert_close(torch.exp(-nll).item(), 2 * 0.5**3, rtol=1e-5, atol=0)
    if backend.fallback_reason:
        fix = "pip install --force-reinstall numba"
        if chosen.type == "cuda":
            fix = "install torch again with pip, which brings NVRTC and cuda-bindings"
        remedy = f"Training works, but more slowly. If a library is at fault: {fix}"
        yield Finding("loss", f"{backend.name} back end, since {backend.fallback_reason}", remedy)
    else:
        yield Finding("loss", f"{backend.name} back end, passed its self-test on {chosen}")
