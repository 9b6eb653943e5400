"""How much of the host's memory is free, and which errors mean that memory ran out."""

import resource
from contextlib import suppress
from pathlib import Path

from asrkit.errors import UserError, first_line

# torch's allocators, cuBLAS and cuDNN, C++, ENOMEM, and the dynamic loader under `ulimit -v`.
SIGNS = (
    *("can't allocate memory", "out of memory", "_ALLOC_FAILED", "bad_alloc"),
    *("Cannot allocate memory", "failed to map segment"),
)


def free_memory() -> int:
    """In bytes, within `ulimit -v` and any limit that Slurm or a container sets by cgroup v2."""
    import psutil  # here, so that a model's weights can be renamed with only torch installed

    free, own = psutil.virtual_memory().available, psutil.Process().memory_info()
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free = min(free, limit - own.vms)
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().strip().rpartition("::/")[2])
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # it is absent, or says "max"
                limit = int(Path("/sys/fs/cgroup", folder, "memory.max").read_text())
                free = min(free, limit - own.rss)
    return free


def is_out_of_memory(error: BaseException) -> bool:
    """On the host or on a GPU."""
    if isinstance(error, RuntimeError | OSError | ImportError):
        return any(sign in str(error) for sign in SIGNS)
    return isinstance(error, MemoryError)


def out_of_memory(error: BaseException) -> UserError:
    """The last resort, where nothing nearer to `error` has named the key to change."""
    return UserError(
        f"Out of memory ({first_line(error)}). Free some or ask for more (`ulimit -v`, Slurm's "
        "--mem, a larger GPU), or use a smaller model or data.batch_duration."
    )
