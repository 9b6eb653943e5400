"""The rendezvous: ranks connect to each other, and their watchdogs do too."""

import itertools
import logging
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache

from torch import distributed

from asrkit.distributed.collectives import Ranks
from asrkit.distributed.environment import LOOPBACK, World, is_command_line
from asrkit.distributed.signals import StopNow, StopRequest
from asrkit.distributed.watchdog import Report, Watchdog
from asrkit.errors import USER_ERROR, Preempted, UserError, first_line

RENDEZVOUS_SECONDS = 600  # importing torch from a busy network disk can take minutes
NO_TIMEOUT = timedelta(days=7)  # for collective calls, since the watchdog detects stalls
# These loggers report on a rank's own device and files. All others would repeat rank zero.
OWN_LOGGERS = ("asrkit.data.storage", "asrkit.losses", "asrkit.data.augment", "asrkit.distributed")
_jobs = itertools.count()  # a sweep runs several in the same processes


@contextmanager
def rendezvous(world: World, stop: StopRequest, report: Report) -> Iterator[Ranks]:
    """An exception on any of several ranks ends them all, with one report and one exit code."""
    with ExitStack() as stack:
        if world.rank:
            for handler in logging.getLogger("asrkit").handlers:
                handler.addFilter(is_ranks_own)
                stack.callback(handler.removeFilter, is_ranks_own)
        try:
            store = open_job_store(world) if world.is_distributed else None
            peers = connect_watchdogs(world, store) if store and world.size > 1 else {}
        except (OSError, RuntimeError) as error:
            if world.size == 1:
                raise rendezvous_error(world, error) from error
            report(USER_ERROR, str(rendezvous_error(world, error)))  # rank zero cannot be told
            raise SystemExit(USER_ERROR) from error
        watchdog = Watchdog(world.rank, peers, report if peers or is_command_line.get() else None)
        with watchdog.watching():
            try:
                group = None
                if store:
                    with watchdog.timeout(RENDEZVOUS_SECONDS):
                        group = join_group(world, store)
                    stack.callback(distributed.destroy_process_group, group)
                yield (ranks := Ranks(world, watchdog, stop, group))
                ranks.barrier()
            except (Exception, KeyboardInterrupt, StopNow) as error:
                if peers and not isinstance(error, Preempted):  # all ranks raise that together
                    watchdog.fail(error)
                raise


def is_ranks_own(record: logging.LogRecord) -> bool:
    return record.name.startswith(OWN_LOGGERS)


def open_job_store(world: World) -> distributed.Store:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    return distributed.PrefixStore(f"asrkit/{attempt}/{next(_jobs)}", open_store(world))


def join_group(world: World, store: distributed.Store) -> distributed.ProcessGroup | None:
    """Make the default group, or return a second one if the user's script has made that."""
    if world.nodes == 1 and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the host's name may not resolve
    try:
        if distributed.is_initialized():
            return distributed.new_group(backend="gloo", timeout=NO_TIMEOUT)
        distributed.init_process_group(
            "gloo", store=store, timeout=NO_TIMEOUT, rank=world.rank, world_size=world.size
        )
    except RuntimeError as error:
        raise rendezvous_error(world, error) from error
    return None


def rendezvous_error(world: World, error: Exception) -> UserError:
    return UserError(
        f"Rank {world.rank} of {world.size} cannot join the rendezvous at "
        f"{world.address}:{world.port} ({first_line(error)}). Check that all ranks have started. "
        "Set MASTER_ADDR to an address of the first node that all can reach, MASTER_PORT to a free "
        "port, or GLOO_SOCKET_IFNAME to the network that joins them."
    )


@cache
def open_store(world: World) -> distributed.Store:
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    hosts = world.rank == 0 and not is_torchruns and not distributed.is_initialized()
    return distributed.TCPStore(
        LOOPBACK if world.nodes == 1 and not is_torchruns else world.address,
        world.port,
        is_master=hosts,
        timeout=timedelta(seconds=RENDEZVOUS_SECONDS),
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
    """Sockets by peer: rank zero has one to every other rank, and those have one to rank zero."""
    if world.rank:
        port, password = store.get("watchdog").split()
        address = LOOPBACK if world.nodes == 1 else world.address
        link = socket.create_connection((address, int(port)), RENDEZVOUS_SECONDS)
        link.sendall(password + world.rank.to_bytes(4))
        return {0: kept_alive(link)}
    peers: dict[int, socket.socket] = {}
    password = secrets.token_hex(8).encode()
    with listen(world, 0) as server:
        server.settimeout(RENDEZVOUS_SECONDS)
        store.set("watchdog", f"{server.getsockname()[1]} {password.decode()}")
        while len(peers) < world.size - 1:
            link, _ = server.accept()
            link.settimeout(5)
            with suppress(OSError):  # a port scanner may connect too
                if (hello := link.recv(len(password) + 4))[:-4] == password:
                    peers[int.from_bytes(hello[-4:])] = kept_alive(link)
    return peers


def kept_alive(link: socket.socket) -> socket.socket:
    """A node that loses power closes nothing, so TCP keep-alive finds that out, in 40 s."""
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return link
