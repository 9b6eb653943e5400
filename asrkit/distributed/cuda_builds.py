"""Compare an NVIDIA GPU and its driver with torch's build, and name the build that would work."""

import os
import platform
import re
import shutil
import subprocess
import warnings
from contextlib import suppress
from typing import NamedTuple

import torch

RELEASES = ("2.11", "2.12", "2.13", "2.14")
# By CUDA's major version. Such a driver runs all its minor versions.
OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}
SMI_SECONDS = 10  # a broken driver can hang nvidia-smi


class Build(NamedTuple):
    name: str
    driver: int
    releases: tuple[str, ...]
    x86_64: tuple[int, ...]  # the compute capabilities of its cubins
    aarch64: tuple[int, ...]

    def runs_on(self, capability: int) -> bool:
        cubins = self.aarch64 if platform.machine() == "aarch64" else self.x86_64
        return has_kernels([f"sm_{x}" for x in cubins], capability)


# From PyTorch's RELEASE.md, the preferred first. Later builds of CUDA 13 suit no other machine.
BUILDS = (
    Build("cu130", 580, RELEASES, (75, 80, 86, 90, 100, 120), (80, 90, 100, 110, 120)),
    Build("cu126", 525, RELEASES, (50, 60, 70, 75, 80, 86, 90), (80, 90)),
    Build("cu128", 525, ("2.11",), (75, 80, 86, 90, 100, 120), (80, 90, 100, 120)),
)


class Gpu(NamedTuple):
    name: str
    driver: int
    capability: int | None  # 70 is 7.0; an old nvidia-smi does not tell


class Fault(NamedTuple):
    cause: str
    remedy: str


def cuda_is_available() -> bool:
    """Without torch's own warning of an old driver, which `unseen_gpu` explains."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization: The NVIDIA driver .* too old")
        return torch.cuda.is_available()


def current_gpu() -> int:
    """Without starting CUDA, at which torch warns at length of what `missing_kernels` explains."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def missing_kernels(index: int) -> Fault | None:
    """For a GPU that torch sees, which shows that the driver suits it."""
    if torch.version.cuda is None or not (architectures := torch.cuda.get_arch_list()):
        return None  # as with ROCm
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch's, of the same
        gpu = torch.cuda.get_device_properties(index)
    if has_kernels(architectures, capability := 10 * gpu.major + gpu.minor):
        return None
    listed = listed_gpu()
    driver = listed.driver if listed else oldest_driver()
    return Fault(
        f"torch {torch.__version__} has no kernels for cuda:{index}, a {gpu.name} "
        f"(sm_{capability}), only for {', '.join(architectures)}",
        remedy(Gpu(gpu.name, driver, capability)),
    )


def unseen_gpu() -> Fault | None:
    """Why torch sees no GPU. None if there is none, or if the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (gpu := listed_gpu()):
        return None
    cause = f"torch {torch.__version__} cannot use the {gpu.name}"
    if torch.version.cuda is None:
        return Fault(f"{cause}, since it is built without CUDA", remedy(gpu))
    if gpu.driver < (needed := oldest_driver()):
        need = f"CUDA {torch.version.cuda} needs driver {needed} or newer, and this is {gpu.driver}"
        return Fault(f"{cause}, since its {need}", remedy(gpu))
    return Fault(
        f"{cause}, though driver {gpu.driver} suits its CUDA {torch.version.cuda}",
        "Check CUDA_VISIBLE_DEVICES, and that the job or the container was given the GPU. After an "
        "update of the driver, restart the machine.",
    )


def has_kernels(architectures: list[str], capability: int) -> bool:
    """A cubin runs on later GPUs of its major version, and PTX on all later ones.

    The suffix "a" limits either to that very capability, and "f" to its major version.
    """
    for kind, number, suffix in re.findall(r"(sm|compute)_(\d+)([af]?)", " ".join(architectures)):
        first = int(number)
        if kind == "compute" and not suffix:
            last = capability
        else:
            last = first if suffix == "a" else first // 10 * 10 + 9
        if first <= capability <= last:
            return True
    return False


def remedy(gpu: Gpu) -> str:
    release = ".".join(torch.__version__.split(".")[:2])
    builds = [x for x in BUILDS if gpu.capability is None or x.runs_on(gpu.capability)]
    if not builds:
        return f"No published build of torch {RELEASES[0]} to {RELEASES[-1]} has kernels for it."

    def install(build: Build) -> str:
        version = release if release in build.releases else build.releases[-1]
        return f"replace torch with the {build.name} build of torch {version}"

    choices = [install(x) for x in builds if x.driver <= gpu.driver][:1]
    if gpu.capability is None:  # so its driver is too old for any, and cu126 suits such GPUs
        builds = builds[1:]
    if gpu.driver < (best := builds[0]).driver:
        update = f"update the NVIDIA driver to {best.driver} or newer"
        if best.name != f"cu{torch.version.cuda}".replace(".", ""):
            update += f" and {install(best)}"
        choices.append(update)
    text = f"To use it, {', or '.join(choices)}."
    if "replace" in text:  # pip takes one build of a version for any other
        text += " Run `pip uninstall torch` first, then follow PyTorch's install instructions."
    return text


def oldest_driver() -> int:
    """For torch's own version of CUDA."""
    major = int(str(torch.version.cuda).split(".")[0])
    return OLDEST_DRIVERS.get(major, max(OLDEST_DRIVERS.values()))


def listed_gpu() -> Gpu | None:
    """The first that nvidia-smi lists."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    with suppress(OSError, subprocess.TimeoutExpired):
        for fields in ("name,driver_version,compute_cap", "name,driver_version"):
            command = [program, f"--query-gpu={fields}", "--format=csv,noheader"]
            result = subprocess.run(command, capture_output=True, timeout=SMI_SECONDS, check=False)
            text = result.stdout.decode(errors="replace")
            if found := re.match(r"(.+?), (\d+)[.\d]*(?:, (\d+)\.(\d))?", text):
                name, driver, major, minor = found.groups()
                return Gpu(name, int(driver), int(major + minor) if major else None)
    return None
