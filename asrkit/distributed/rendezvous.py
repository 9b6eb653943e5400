"""Ranks find each other, work, and end together."""

import itertools
import logging
import os
import secrets
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache

from torch import distributed

from asrkit.distributed.collectives import Ranks
from asrkit.distributed.environment import LOOPBACK, World
from asrkit.distributed.signals import StopRequest
from asrkit.distributed.watchdog import Watchdog
from asrkit.errors import (
    BROKEN_JOB,
    BROKEN_PIPE,
    INTERRUPTED,
    USER_ERROR,
    Preempted,
    UserError,
    first_line,
)

log = logging.getLogger(__name__)

SECONDS_TO_MEET = 600  # importing torch from a busy network disk can take minutes
NO_TIMEOUT = timedelta(days=7)  # of collective calls: the watchdog knows better what a stall is
# Others say what rank 0 says too. These speak of the rank's own device and files.
OWN_LOGGERS = ("asrkit.losses", "asrkit.data.augment", "asrkit.distributed")
_jobs = itertools.count()  # a sweep runs several in the same processes


@contextmanager
def together(world: World, stop: StopRequest) -> Iterator[Ranks]:
    """An exception on any of several ranks ends them all, with one message and one exit code."""
    if not world.is_distributed:
        with (watchdog := Watchdog()).watching():
            yield Ranks(world, watchdog, stop)
        return
    if world.rank:
        for handler in logging.getLogger("asrkit").handlers:
            handler.addFilter(lambda record: record.name.startswith(OWN_LOGGERS))
    try:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        store = distributed.PrefixStore(f"asrkit/{attempt}/{next(_jobs)}", open_store(world))
        watchdog = Watchdog(world.rank, connect_watchdogs(world, store))
    except (OSError, RuntimeError) as error:
        log.error("%s", cannot_meet(world, error))
        raise SystemExit(USER_ERROR) from error
    ranks = Ranks(world, watchdog, stop)
    with watchdog.watching():
        try:
            with watchdog.allowing(SECONDS_TO_MEET):
                join_group(world, store)
            yield ranks
            ranks.barrier()
        except Preempted:
            if stop.on_signal == stop.stop_now:  # otherwise all have agreed on it
                watchdog.fail(Preempted.CODE, Preempted.MESSAGE * (world.launcher != "asrkit"))
            raise
        except KeyboardInterrupt:
            watchdog.fail(INTERRUPTED, "")
        except UserError as error:
            watchdog.fail(USER_ERROR, str(error))
        except BrokenPipeError:  # the reader of standard output, such as `head`, has had enough
            watchdog.fail(BROKEN_PIPE, "")
        except Exception:
            watchdog.fail(BROKEN_JOB, f"Rank {world.rank} failed.\n{traceback.format_exc()}")
    distributed.destroy_process_group()


def join_group(world: World, store: distributed.Store) -> None:
    if world.nodes == 1 and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the host's name may not resolve
    try:
        distributed.init_process_group(
            "gloo", store=store, timeout=NO_TIMEOUT, rank=world.rank, world_size=world.size
        )
    except RuntimeError as error:
        raise cannot_meet(world, error) from error


def cannot_meet(world: World, error: Exception) -> UserError:
    return UserError(
        f"Rank {world.rank} of {world.size} cannot meet the others at {world.address}:{world.port} "
        f"({first_line(error)}). Check that all have started. Set MASTER_ADDR to an address of "
        "the first node that all can reach, MASTER_PORT to a free port, or GLOO_SOCKET_IFNAME to "
        "the network that joins them."
    )


@cache
def open_store(world: World) -> distributed.Store:
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    hosts = world.rank == 0 and not is_torchruns
    return distributed.TCPStore(
        LOOPBACK if world.nodes == 1 and not is_torchruns else world.address,
        world.port,
        is_master=hosts,
        timeout=timedelta(seconds=SECONDS_TO_MEET),
        wait_for_workers=False,
        master_listen_fd=listen(world, world.port).detach() if hosts else None,
    )


def listen(world: World, port: int) -> socket.socket:
    if world.nodes == 1 or world.address == LOOPBACK:
        return socket.create_server((LOOPBACK, port), backlog=world.size)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=world.size)


def connect_watchdogs(world: World, store: distributed.Store) -> dict[int, socket.socket]:
    """For rank 0 a socket to each other rank, and for those one to rank 0."""
    if world.rank:
        port, password = store.get("watchdog").split()
        address = LOOPBACK if world.nodes == 1 else world.address
        link = socket.create_connection((address, int(port)), SECONDS_TO_MEET)
        link.sendall(password + world.rank.to_bytes(4))
        return {0: kept_alive(link)}
    peers: dict[int, socket.socket] = {}
    password = secrets.token_hex(8).encode()
    with listen(world, 0) as server:
        server.settimeout(SECONDS_TO_MEET)
        store.set("watchdog", f"{server.getsockname()[1]} {password.decode()}")
        while len(peers) < world.size - 1:
            link, _ = server.accept()
            link.settimeout(5)
            with suppress(OSError):  # anyone may knock at an open port
                if (hello := link.recv(len(password) + 4))[:-4] == password:
                    peers[int.from_bytes(hello[-4:])] = kept_alive(link)
    return peers


def kept_alive(link: socket.socket) -> socket.socket:
    """A node that loses power closes nothing, so the kernel asks after it, for 40 s in all."""
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return link
