import multiprocessing
import os
import time

import pytest

from asrkit.data.storage.cache import NoRoom, ShardCache
from asrkit.errors import UserError
from tests.processes import wait_until


@pytest.fixture
def cache(tmp_path):
    return ShardCache(str(tmp_path), 3500 / 1e9)


def add(cache, name, size=1000, **options):
    cache.open(name, size, lambda file: file.write(bytes(1000)), **options).close()
    time.sleep(0.01)  # file times advance in ticks


def held(cache):
    return "".join(sorted(file.name for file in (cache.folder / "entries").iterdir()))


def start(function):
    (process := multiprocessing.get_context("fork").Process(target=function)).start()
    return process


@pytest.mark.parametrize("estimate", [1000, 0])
def test_the_least_recently_used_entry_goes(cache, estimate):
    for name in "abcad":
        add(cache, name, estimate)
    assert held(cache) == "acd"


def test_pinned_entries_stay_and_only_what_is_needed_now_exceeds_the_limit(cache):
    cache.pin(pins := cache.pins_file(cache), "abc")
    for name in "abc":
        add(cache, name)
    with pytest.raises(NoRoom):
        add(cache, "d", ahead=True)
    add(cache, "d")
    assert held(cache) == "abcd"
    cache.pin(pins, "a")
    add(cache, "e", ahead=True)
    assert held(cache) == "ade"


def test_a_killed_process_keeps_no_pin_no_lock_and_no_room(cache):
    def hang():
        cache.pin(cache.pins_file(cache), "a")
        add(cache, "a")
        cache.open("b", 2500, lambda file: time.sleep(60))

    process = start(hang)
    wait_until(lambda: any(cache.folder.glob("partial/*-2500")))
    process.kill()
    process.join()
    for name in "bcd":
        add(cache, name, ahead=True)
    assert held(cache) == "bcd"
    assert not [*cache.folder.glob("p*/*")]


def test_of_several_processes_one_makes_the_entry(cache, tmp_path):
    def write(file):
        (tmp_path / f"made-by-{os.getpid()}").touch()
        time.sleep(0.2)
        file.write(b"whole")

    def read():
        assert cache.open("a", 5, write).read() == b"whole"

    processes = [start(read) for _ in range(3)]
    wait_until(lambda: not any(process.is_alive() for process in processes))
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert len([*tmp_path.glob("made-by-*")]) == 1


def test_a_failed_write_leaves_nothing(cache):
    with pytest.raises(ZeroDivisionError):
        cache.open("a", 5, lambda file: file.write(b"half") / 0)
    assert not [*cache.folder.glob("[ep]*/*")]


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"cannot write the cache.*data\.cache_dir"):
        add(ShardCache(str(tmp_path / "file")), "a")


def test_an_entry_from_before_a_reboot_is_made_again(cache):
    add(cache, "a")
    os.utime(cache.folder / "entries/a", (0, 0))
    with cache.open("a", 3, lambda file: file.write(b"new")) as entry:
        assert entry.read() == b"new"
