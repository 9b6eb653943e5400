"""torch's answers about its build and the GPU are made up, and so is nvidia-smi."""

import logging
import warnings
from types import SimpleNamespace

import pytest
import torch

import asrkit
from asrkit import doctor
from asrkit.distributed.cuda_builds import has_kernels
from asrkit.distributed.device import device_of_rank, find_device, warn_of_unseen_gpu
from asrkit.distributed.environment import World
from tests.helpers import assert_refused

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
BUILDS = {
    "cpu": (None, ""),
    "cu126": ("12.6", "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"),
    "cu130": ("13.0", CUDA_13),
}
CAPABILITIES = {"K80": 37, "V100": 70, "L4": 89, "H100": 90, "B200": 100}
SMI = """#!/bin/sh
case $1 in
*compute_cap) [ {driver} -ge 510 ] || {{ echo 'Field "compute_cap" is not valid.'; exit 2; }}
    echo "{name}, {driver}.54.03, {major}.{minor}" ;;
*) echo "{name}, {driver}.54.03" ;;
esac
"""
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def pretend(version, driver, *names):
        cuda, architectures = BUILDS[version.partition("+")[2]]
        gpus = [
            SimpleNamespace(name=x, major=CAPABILITIES[x] // 10, minor=CAPABILITIES[x] % 10)
            for x in names
        ]
        (smi := tmp_path / "nvidia-smi").write_text(SMI.format(driver=driver, **vars(gpus[0])))
        smi.chmod(0o755)
        is_too_old = cuda and driver < {"12.6": 525, "13.0": 580}[cuda]

        def is_available():
            if is_too_old:
                message = "CUDA initialization: The NVIDIA driver on your system is too old (found"
                warnings.warn(message, stacklevel=1)
            return bool(cuda) and not is_too_old

        def properties(index):
            warnings.warn("Found GPU0, which is of compute capability ...", stacklevel=1)
            return gpus[index]

        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr("platform.machine", lambda: "x86_64")
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
        warn_of_unseen_gpu.cache_clear()

    return pretend


@pytest.mark.parametrize(
    ("architectures", "running", "others"),
    [
        (CUDA_13, [75, 89, 103, 121], [70, 110, 130]),
        ("sm_86 compute_90", [86, 89, 90, 120], [80]),
        ("sm_100a compute_100a compute_120f", [100, 121], [103, 130]),
    ],
)
def test_cubins_and_ptx(architectures, running, others):
    assert [x for x in running + others if has_kernels(architectures.split(), x)] == running


@pytest.mark.parametrize(
    ("version", "driver", "gpu", "remedy"),
    [
        ("2.14.1+cu130", 580, "V100", "it, replace torch with the cu126 build of torch 2.14."),
        ("2.12.0+cu126", 580, "B200", "it, replace torch with the cu130 build of torch 2.12."),
        ("2.13.0+cu126", 570, "B200", "cu128 build of torch 2.11, or update .* 580 .* cu130"),
        ("2.13.0+cu130", 580, "K80", "No published build"),
    ],
)
def test_a_gpu_without_kernels_is_refused(machine, version, driver, gpu, remedy):
    machine(version, driver, gpu)
    with pytest.raises(asrkit.UserError, match=f'no kernels for .*{gpu}.*{remedy}.*device="cpu"'):
        asrkit.load("model.safetensors")
    [finding] = doctor.device()
    assert "no kernels" in finding.state
    assert finding.remedy
    assert find_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("version", "driver", "gpu", "phrases"),
    [
        ("2.13.0+cpu", 580, "H100", ["without CUDA", "it, replace torch with the cu130 build"]),
        ("2.13.0+cpu", 580, "V100", ["without CUDA", "it, replace torch with the cu126 build"]),
        ("2.14.0+cu130", 550, "L4", ["is 550", "cu126 build of torch 2.14, or update", "newer."]),
        ("2.14.0+cu130", 550, "V100", ["needs driver 580", "cu126 build of torch 2.14. Run"]),
        (
            "2.11.0+cu130",
            470,
            "V100",
            ["it, update the NVIDIA driver to 525 or newer and", "cu126"],
        ),
    ],
)
def test_a_gpu_that_torch_cannot_see(machine, caplog, version, driver, gpu, phrases):
    machine(version, driver, gpu)
    find_device("cpu")
    device_of_rank("auto", 2, World("asrkit", 1, 2, 1))
    [finding] = doctor.device()
    with pytest.raises(asrkit.UserError) as refusal:
        find_device("gpu")
    assert not caplog.records
    assert find_device().type == find_device().type == "cpu"
    [warning] = caplog.records
    assert warning.levelno == logging.WARNING
    for text in (warning.message, str(refusal.value), finding.state + finding.remedy):
        assert all(phrase in text for phrase in phrases), text


@pytest.mark.parametrize("hidden_by", ["variable", "no driver", "no GPU"])
def test_no_gpu_is_no_warning(machine, caplog, monkeypatch, tmp_path, hidden_by):
    machine("2.13.0+cpu", 580, "H100")
    if hidden_by == "variable":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif hidden_by == "no driver":
        (tmp_path / "nvidia-smi").unlink()
    else:
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho No devices were found; exit 6")
    assert (find_device().type, caplog.records) == ("cpu", [])


def test_only_the_gpu_that_is_used_counts(machine, train):
    machine("2.13.0+cu130", 580, "V100", "L4")
    assert device_of_rank("auto", [1], World()) == find_device("cuda:1") == torch.device("cuda:1")
    with pytest.raises(asrkit.UserError, match="no cuda:2"):
        find_device("cuda:2")
    assert_refused(train("trainer.accelerator=auto"), "V100", "cu126", "trainer.accelerator=cpu")
