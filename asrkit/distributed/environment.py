"""This process's place among the job's ranks, as torchrun or srun has told it."""

import os
import re
import sys
import zlib
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Literal

import psutil

from asrkit.errors import UserError
from asrkit.settings import Count, CountOrZero, Range

Devices = (
    Count
    | Literal["auto", -1]
    | Annotated[list[CountOrZero], Range("a list of GPU numbers", lambda gpus: len(gpus) > 0)]
)
Nodes = Count | Literal["auto"]

LOOPBACK = "127.0.0.1"
SLURM_PORTS = range(15_000, 32_000)  # below those that Linux hands out by itself
FIRST_SPECIAL_STEP = 0xFFFF_FFF0  # Slurm numbers its batch and interactive shells from here
# Earlier ones override later ones. The first is undocumented, but srun's own options set no other.
GPU_BINDINGS = (
    *("SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_GPU_BIND"),
    *("SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU"),
)
# Only the command line owns its process, so only there may a stall of a single rank end it.
is_command_line = ContextVar("is_command_line", default=False)
# torch keeps a CPU kernel for each shape that it has met, up to 1,024 in each of these caches.
# Batches hardly ever repeat a shape, so that is hundreds of megabytes of slow growth for nothing.
CPU_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
KERNELS_OF_ONE_STEP = 64


@dataclass(frozen=True)
class World:
    """A process's rank, the world size, and the address of the rendezvous."""

    launcher: Literal["asrkit", "torchrun", "srun"] | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    nodes: int = 1
    address: str = LOOPBACK  # of rank zero
    port: int = 0

    @property
    def is_distributed(self) -> bool:
        return self.size > 1 or self.launcher == "torchrun"


def variables() -> dict[str, str]:
    """Without the empty ones, which `export A=$B` leaves if B is unset."""
    return {name: value for name, value in os.environ.items() if value}


def launched_world() -> World:
    """Read the launcher's variables: torchrun's first, since srun may have started torchrun."""
    env, step = variables(), slurm_step()
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        return step
    size = int(env["WORLD_SIZE"])
    # Job scripts export these for srun's own tasks, often with no LOCAL_RANK or with one RANK.
    if size == step.size > 1 and "TORCHELASTIC_RUN_ID" not in env:
        return step
    nodes = max(1, size // int(env.get("LOCAL_WORLD_SIZE", 1)))
    place = int(env["RANK"]), size, int(env.get("LOCAL_RANK", step.local_rank)), nodes
    return World("torchrun", *place, env["MASTER_ADDR"], int(env["MASTER_PORT"]))


def slurm_step() -> World:
    """The tasks of the srun that started this process, if one did."""
    env = variables()

    def of_step(name: str, of_job: str) -> str:
        return env.get(f"SLURM_STEP_{name}") or env.get(f"SLURM_{of_job}", "1")

    if int(env.get("SLURM_STEP_ID", FIRST_SPECIAL_STEP)) >= FIRST_SPECIAL_STEP:
        return World()
    size, nodes = int(of_step("NUM_TASKS", "NTASKS")), int(of_step("NUM_NODES", "NNODES"))
    if "SLURM_PTY_PORT" in env and (size == 1 or is_step_of_a_shell()):
        return World()
    first = LOOPBACK if nodes == 1 else first_host(of_step("NODELIST", "NODELIST"))
    # Each srun gets its own port, since a process of the previous one may still hold its port.
    step = [env.get(f"SLURM_{name}") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]
    port = SLURM_PORTS[zlib.crc32(repr(step).encode()) % len(SLURM_PORTS)]
    return World(
        "srun",
        rank=int(env.get("SLURM_PROCID", 0)),
        size=size,
        local_rank=int(env.get("SLURM_LOCALID", 0)),
        nodes=nodes,
        address=env.get("MASTER_ADDR", first),
        port=int(env.get("MASTER_PORT", port)),
    )


def is_step_of_a_shell() -> bool:
    """Whether the step's variables are those of `srun --pty bash`, whose other tasks have ended.

    All that starts there inherits them. Another srun replaces them, but keeps SLURM_PTY_PORT.
    """
    env = os.environ
    if env.get("ENVIRONMENT") == "BATCH" and "SLURM_UMASK" not in env:
        return True  # Slurm unsets that for a batch script, and srun sets it for its tasks
    task = int(env.get("SLURM_TASK_PID", 0))
    if task == os.getpid() and not hasattr(sys, "ps1"):  # `srun --pty asrkit`, and not a REPL
        return False
    # Only the task of --pty has a terminal. A command that is detached from it has none itself.
    for process in (os.getpid(), task):
        with suppress(psutil.Error):
            if psutil.Process(process).terminal():
                return True
    return False


def binds_gpus(world: World) -> bool:
    """Whether Slurm shows each of a node's several tasks only its own GPUs."""
    binding = next(filter(None, map(os.environ.get, GPU_BINDINGS)), "none")
    return world.launcher == "srun" and world.size > world.nodes and "none" not in binding


def first_host(node_list: str) -> str:
    """`gpu[07-09,12],cpu1` starts with gpu07."""
    return re.sub(r"\[([^-,\]]*)[^\]]*\]", r"\1", node_list).split(",")[0]


def count_ranks_to_start(world: World, devices: Devices, nodes: Nodes) -> int:
    """The number of local ranks to start. Under a launcher it is one, and the keys must agree."""
    count = count_devices(devices)
    if world.launcher is None:
        if nodes not in ("auto", 1):
            raise UserError(
                f"trainer.num_nodes={nodes} needs a launcher that starts a process on each node. "
                "Put srun or torchrun before the command."
            )
        return count or 1
    wanted_nodes = world.nodes if nodes == "auto" else nodes
    each = count or -(-world.size // world.nodes)
    if wanted_nodes == world.nodes and (count is None or count * world.nodes == world.size):
        return 1
    remedy = {
        "srun": f"#SBATCH --nodes={wanted_nodes} and #SBATCH --ntasks-per-node={each}",
        "torchrun": f"--nnodes={wanted_nodes} --nproc-per-node={each}",
    }[world.launcher]
    raise UserError(
        f"{world.launcher} started {world.size} task(s) on {world.nodes} node(s), but "
        f"trainer.devices={devices} and trainer.num_nodes={nodes} ask for {each} on each of "
        f"{wanted_nodes}. Write {remedy}, or leave those two keys out."
    )


def count_devices(devices: Devices) -> int | None:
    if devices == "auto":
        return None
    if devices == -1:
        import torch

        return max(1, torch.cuda.device_count())
    return len(devices) if isinstance(devices, list) else devices


def prepare_environment() -> None:
    """Set the variables that torch reads when it is imported or first used."""
    for variable in CPU_KERNEL_CACHES:
        os.environ.setdefault(variable, str(KERNELS_OF_ONE_STEP))
    # Or each rank would repeat advice on DDP's settings, which asrkit chooses on purpose.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
