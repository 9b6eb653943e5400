"""What one process does: warm up, time and profile one side at one size."""

import gc
import re
import resource
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from asrkit.training.optim.optimizers import build_optimizer
from benchmarks.gpu.processes import reason
from benchmarks.gpu.sides import SIDES, System
from benchmarks.gpu.workload import SPREAD, Workload
from benchmarks.measure import peak_bytes, seconds, table
from benchmarks.step import OPTIM, RATE, hybrid

# Each head and optimiser has lengths of its own, as seconds from the batch's, so that all are new.
# The last that a process times is the one that it profiles.
OFFSETS = {
    ("ctc", "adamw"): (-0.54, -0.27, 0.27, 0.54),
    ("transducer", "muon"): (-0.45, -0.18, 0.18, 0.45),
    ("transducer", "adamw"): (-0.36, -0.09, 0.09, 0.36),
    ("transducer", None): (-0.36, -0.09, 0.09, 0.36),  # decoding
}
PROFILE_ROWS = 8


class Case(NamedTuple):
    size: str
    batch: str
    head: str
    optimizer: str | None  # None in decoding
    side: str


@dataclass(frozen=True)
class Result:
    case: Case
    failure: str = ""
    speed: float = 0  # audio seconds a second
    new_speed: float = 0
    flop_rate: float = 0
    tokens_a_second: float = 0  # of audio
    peak_bytes: int = 0
    step_bytes: int = 0
    paths: str = ""
    profile: str = ""

    @property
    def library(self) -> str:
        return SIDES[self.case.side].library


@dataclass(frozen=True)
class Task:
    name: str
    work: Workload

    def __str__(self) -> str:
        return f"{self.name}, {self.work.size}"

    def cases(self) -> list[Case]:
        side = SIDES[self.name]
        optimizers = ["adamw", "muon"] if side.library == "asrkit" else ["adamw"]
        return [
            Case(self.work.size, batch, head, optimizer, self.name)
            for head, optimizer in OFFSETS
            if optimizer in (optimizers if side.part == "training" else [None])
            for batch in self.work.batches
        ]

    def prepare(self) -> None:
        """Import and compile. Others do the same meanwhile, so it holds little of the GPU."""
        side, work = SIDES[self.name], self.work
        module = side.module()
        torch.backends.cuda.matmul.allow_tf32 = True
        if work.device.type == "cpu":
            torch.set_num_threads(1)  # or autograd's threads race to remake a forked thread pool
            # The peers autocast their LSTM, which oneDNN runs in bf16 on few CPUs.
            torch.backends.mkldnn.enabled = side.library == "asrkit"
        gc.freeze()  # or each collection would visit all that the imports have made
        if side.warm_up_layers == 0:
            return
        layers = min(side.warm_up_layers or work.encoder["layers"], work.encoder["layers"])
        shallow = replace(work, encoder=work.encoder | {"layers": layers})
        system = module.training(shallow, "ctc", **side.options)
        for batch in work.batches:
            for offset in (SPREAD, 0, -SPREAD):
                try:
                    backward(work.device, system.on(*work.data(batch, offset)))
                except torch.OutOfMemoryError:  # there will be room in its own turn
                    traceback.print_exc()
                system.model.zero_grad()
                release_memory()
        del system
        release_memory()

    def run(self) -> Iterator[Result]:
        """A result comes again when it has its profile."""
        cases, count = self.cases(), len(self.work.batches)
        for start in range(0, len(cases), count):
            group = cases[start : start + count]  # which share a model
            # The profiler goes last, since launches stay slower after it.
            yield from self.run_group(group, with_profile=group[-1] == cases[-1])
            release_memory()

    def run_group(self, cases: list[Case], *, with_profile: bool) -> Iterator[Result]:
        system, results = self.build(cases[0].head, cases[0].optimizer), []
        for case in cases:
            try:
                results.append(self.measure(system, case))
                yield results[-1]
            except Exception as error:  # another batch or head may still run
                traceback.print_exc()
                yield Result(case, failure=reason(error))
            system.model.zero_grad()
            release_memory()
        for result in results if with_profile else []:
            job = system.on(*self.work.data(result.case.batch))
            yield replace(result, profile=profile(job, self.work.device))

    def build(self, head: str, optimizer_name: str | None) -> System:
        """The side's system, whose timed function is now a whole step, or has no gradients."""
        side, work = SIDES[self.name], self.work
        if optimizer_name is None:
            system = side.module().decoding(work, **side.options)
            whole = torch.no_grad()(lambda decode: decode())
        else:
            system = side.module().training(work, head, **side.options)
            optimizer = build_optimizer(OPTIM | {"name": optimizer_name}, system.model, fused=True)
            whole = partial(step, work.device, [*system.model.parameters()], optimizer)
        with torch.device("meta"):
            own = hybrid(work.encoder)
        expected = parameter_count(own.encoder) + parameter_count(getattr(own, head))
        if (found := parameter_count(system.model)) != expected:
            raise ValueError(f"it has {found} parameters, and asrkit {expected}")
        return replace(system, on=lambda *data: partial(whole, system.on(*data)))

    def measure(self, system: System, case: Case) -> Result:
        work, device = self.work, self.work.device
        first = system.on(*work.data(case.batch))
        first()  # which makes the optimiser's state
        gc.collect()
        held, rise = held_bytes(device), peak_bytes(device, first)

        batches = [work.data(case.batch, x) for x in OFFSETS[case.head, case.optimizer]]
        duration = sum(audio.values.numel() for audio, _ in batches) / RATE
        jobs, outputs = [system.on(*data) for data in batches], []

        def one_pass() -> None:  # with no wait between steps, so the host runs ahead as in training
            outputs[:] = [job() for job in jobs]

        new, met = (duration / seconds(device, n, one_pass)[0] for n in (1, work.repeats))
        result = Result(
            case,
            speed=met,
            new_speed=new,
            peak_bytes=held + rise,
            step_bytes=rise,
            paths=system.paths,
        )
        if case.optimizer is None:
            return replace(result, tokens_a_second=sum(outputs) / duration)
        if not torch.stack(outputs).isfinite().all():
            raise ValueError("the loss is not finite")
        return replace(result, flop_rate=met * work.flop_a_second(case.head, case.batch))


def backward(device: torch.device, forward: Callable[[], Tensor]) -> Tensor:
    with torch.autocast(device.type, torch.bfloat16):
        loss = forward()
    loss.backward()
    return loss.detach()


def step(
    device: torch.device,
    parameters: list[torch.nn.Parameter],
    optimizer: torch.optim.Optimizer,
    forward: Callable[[], Tensor],
) -> Tensor:
    loss = backward(device, forward)
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def parameter_count(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def held_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()  # which does nothing where CUDA is not in use


def product_rate(device: torch.device, size: int, count: int = 10) -> float:
    """FLOP a second in square bf16 products."""
    left, right, result = torch.randn(3, size, size, device=device, dtype=torch.bfloat16)
    [taken] = seconds(device, 3, lambda: [torch.mm(left, right, out=result) for _ in range(count)])
    return count * 2 * size**3 / taken


def profile(job: Callable[[], Any], device: torch.device) -> str:
    """The longest kernels. To record the host's operators too would take seconds a step."""
    kind = device.type.upper()
    with torch.profiler.profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
        seconds(device, 1, job)
    key = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    events = [x for x in profiler.key_averages() if x.device_type == getattr(DeviceType, kind)]
    events.sort(key=lambda x: -getattr(x, key))
    total = sum(getattr(x, key) for x in events)
    rows = [["kernel", f"calls, of {sum(x.count for x in events)}", f"ms, of {total / 1e3:.1f}"]]
    for x in events[:PROFILE_ROWS]:
        name = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", x.key)
        rows.append([name[:100], str(x.count), f"{getattr(x, key) / 1e3:.1f}"])
    return table(rows)
