"""Locks, on a filesystem that has flock and on ones that lack it."""

import errno
import fcntl
import os
import signal
import socket
import time

import pytest
from filelock._filesystem import _exchange

from asrkit import locks
from asrkit.data import cache
from tests.processes import Launched


def without_flock(number, host, patch=setattr):
    """As on a node called `host`, whose NFS or Lustre has neither flock nor RENAME_EXCHANGE."""

    def refuse(*_):
        raise OSError(number, os.strerror(number))

    patch(fcntl, "flock", refuse)
    patch(_exchange, "_rename_call", lambda: (lambda *_: errno.EINVAL, 0))
    patch(socket, "gethostname", lambda: host)
    patch(locks, "LEASE_SECONDS", 1)


def holder(file, number):
    def hold():
        with cache.file_lock(file):
            file.touch()
            time.sleep(999)

    def prepare():
        if number:
            without_flock(number, "first")

    return Launched(hold, file.with_name("output"), prepare=prepare)


@pytest.mark.parametrize("number", [None, errno.ENOSYS, errno.ENOLCK, 524])
def test_a_lock_keeps_others_out_until_its_holder_is_killed(tmp_path, monkeypatch, number):
    if number:
        without_flock(number, "second", monkeypatch.setattr)
    with holder(tmp_path / "a", number) as job:
        job.wait_until((tmp_path / "a").exists)
        with pytest.raises(TimeoutError), locks.locked(tmp_path / "a.lock", 0):
            pass
    assert (tmp_path / "a.lock.lease").exists() == bool(number)
    with locks.locked(tmp_path / "a.lock", 0):
        pass
    assert not (tmp_path / "a.lock.lease").exists()


def test_the_cache_does_not_wait_for_ever_for_a_frozen_holder(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cache, "LOCK_SECONDS", 0.1)
    with holder(tmp_path / "a", None) as job:
        job.wait_until((tmp_path / "a").exists)
        job.signal(signal.SIGSTOP)
        with cache.file_lock(tmp_path / "a"):
            assert "makes it too" in caplog.text


def test_a_killed_run_resumes_on_another_node(train, train_arguments, tmp_path, monkeypatch):
    arguments, output = train_arguments("trainer.max_steps=9999"), tmp_path / "output"
    with Launched(arguments, output, prepare=lambda: without_flock(errno.ENOSYS, "first")) as job:
        job.wait_until((tmp_path / "run/last.ckpt").exists)
    without_flock(errno.ENOSYS, "second", monkeypatch.setattr)
    assert "Resuming from step" in train("trainer.max_steps=1").stderr
