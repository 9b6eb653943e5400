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
    "sacrebleu": "sacrebleu",
    "safetensors": "safetensors",
    "soundfile": "soundfile",
    "av": "av",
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

    from asrkit.distributed.cuda_builds import cuda_is_available, missing_kernels, unseen_gpu
    from asrkit.distributed.device import named_device

    if cuda_is_available():
        for index in range(torch.cuda.device_count()):
            if fault := missing_kernels(index):
                yield Finding("device", *fault)
                continue
            gpu = torch.cuda.get_device_properties(index)
            memory = f"{gpu.total_memory / 2**30:.0f} GiB"
            yield Finding(
                "device", f"cuda:{index}, {gpu.name}, {memory}, CUDA {torch.version.cuda}"
            )
        return
    state = f"{named_device('auto', warns=False)}, {torch.get_num_threads()} threads"
    if fault := unseen_gpu():
        yield Finding("device", f"{state}. {fault.cause}", fault.remedy)
    elif shutil.which("nvidia-smi"):
        remedy = (
            "Check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it. "
            "On a cluster, ask for a GPU node."
        )
        yield Finding("device", f"{state}; there is an NVIDIA driver, but no GPU shows", remedy)
    else:
        yield Finding("device", state)


def loss() -> Iterator[Finding]:
    import torch

    from asrkit.distributed.cuda_builds import missing_kernels
    from asrkit.distributed.device import named_device
    from asrkit.losses import transducer_loss
    from asrkit.losses.otc.selection import select_backend as select_otc_backend
    from asrkit.losses.transducer.backend import select_backend

    chosen = named_device("auto", warns=False)
    if chosen.type == "cuda" and missing_kernels(0):  # which `device` has reported
        chosen = torch.device("cpu")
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
    fix = "pip install --force-reinstall numba"
    if chosen.type == "cuda":
        fix = "install the same build of torch with pip, which brings NVRTC and cuda-bindings"
    remedy = f"Training works, but more slowly. If a library is at fault: {fix}"
    for label, own in (("loss", backend), ("OTC loss", select_otc_backend(chosen))):
        if own.fallback_reason:
            yield Finding(label, f"{own.name} back end, since {own.fallback_reason}", remedy)
        else:
            yield Finding(label, f"{own.name} back end, passed its self-test on {chosen}")
