"""A lock between processes that ends with its holder, also on filesystems that have no flock."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

# As some Lustre and NFS mounts answer. 524 is the kernel's ENOTSUPP, which has no name in errno.
NO_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524
LEASE_SECONDS = 30


@contextmanager
def locked(path: Path, timeout: float) -> Iterator[None]:
    """Raise `TimeoutError` if a live process holds the lock for `timeout` seconds."""
    # filelock's own fallback is a marker that no other host removes if its holder is killed.
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout)
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        lock = leased(path.with_name(f"{path.name}.lease"), timeout)
    try:
        yield
    finally:
        lock.release()


def leased(marker: Path, timeout: float) -> filelock.BaseFileLock:
    """The holder keeps touching `marker`, so one that stays untouched is a dead process's."""
    lease = filelock.SoftFileLease(
        marker, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 15
    )
    deadline = time.monotonic() + timeout
    while True:
        touched = last_touched(marker)
        with suppress(filelock.Timeout):
            lease.acquire(LEASE_SECONDS)
            return lease
        if last_touched(marker) == touched:
            # filelock takes a lease over only by RENAME_EXCHANGE, which NFS and Lustre lack.
            marker.unlink(missing_ok=True)
        elif time.monotonic() > deadline:
            raise filelock.Timeout(str(marker))


def last_touched(marker: Path) -> int | None:
    with suppress(FileNotFoundError):
        return marker.stat().st_mtime_ns
    return None
