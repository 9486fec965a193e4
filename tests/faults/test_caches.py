"""Faults of the cache folder, met by every family."""

import os
import resource
import signal
import sys
import warnings
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest

from lit_data import LitDataError, LitDataWarning
from tests.faults.families import FAMILIES
from tests.faults.support import FORK, Job, SmallDisk, in_child, nothing_leaks

PAGE = resource.getpagesize()
EACH_KIND_OF_FILE = ["subject", "cached shards"]
each_kind_of_file = pytest.mark.parametrize("name", EACH_KIND_OF_FILE)
"""For the faults that only the cache's own code meets, whichever family has called it."""


@pytest.fixture(params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture
def cache(tmp_path):
    return tmp_path


@pytest.fixture
def epoch(name, written, cache):
    return partial(FAMILIES[name].epoch, written(name)[0], cache)


@pytest.fixture
def expected(name, written):
    return written(name)[1]


def finished_files(cache):
    return sorted([*cache.rglob("*.index"), *cache.rglob("*.tar")])


def before_each_rename(action):
    """A cache file is whole but nameless just before its rename, and its lock is held."""
    sys.addaudithook(lambda event, _: event == "os.rename" and action())


def test_a_job_killed_before_any_one_file_is_finished_spoils_nothing(epoch, expected, cache):
    def die_at_the_second_file():
        files = []

        def count():
            files.append(None)
            if len(files) == 2:
                os.kill(os.getpid(), signal.SIGKILL)

        before_each_rename(count)
        return epoch()

    def die_at_the_first_file():
        before_each_rename(lambda: os.kill(os.getpid(), signal.SIGKILL))
        epoch()

    assert in_child(die_at_the_first_file) == signal.SIGKILL
    finished = 0
    while (outcome := in_child(die_at_the_second_file)) == signal.SIGKILL:
        assert len(finished_files(cache)) == (finished := finished + 1)
    assert outcome == expected
    assert not list(cache.rglob("*.partial"))


@each_kind_of_file
def test_a_job_killed_half_way_through_a_write_spoils_nothing(epoch, expected, cache):
    def die_past_100_bytes():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        epoch()

    assert in_child(die_past_100_bytes) == signal.SIGXFSZ
    assert epoch() == expected
    assert not list(cache.rglob("*.partial"))


@each_kind_of_file
def test_jobs_that_start_at_once_build_each_file_once(epoch, expected, cache):
    start = FORK.Barrier(3)

    def work():
        built = []
        before_each_rename(lambda: built.append(None))
        start.wait()
        return epoch(), len(built)

    jobs = [Job(work) for _ in range(3)]
    epochs, built = zip(*(job.result() for job in jobs), strict=True)
    assert list(epochs) == [expected] * 3
    assert sum(built) == len(finished_files(cache))


def flipped(content):
    return bytes(byte ^ (place % 97 == 96) for place, byte in enumerate(content))


def emptied(content):
    return b""


def halved(content):
    return content[: len(content) // 2]


@pytest.mark.parametrize(
    ("name", "damage"),
    [*product(FAMILIES, [flipped]), *product(EACH_KIND_OF_FILE, [emptied, halved])],
)
def test_damaged_files_are_made_again(name, epoch, expected, cache, damage):
    epoch()
    sound = {path: path.read_bytes() for path in finished_files(cache)}
    for path, content in sound.items():
        path.write_bytes(damage(content))
    told = pytest.warns(LitDataWarning, match="was damaged, and is fetched again")
    with told if name == "cached shards" else nullcontext():
        assert epoch() == expected
    assert {path: path.read_bytes() for path in finished_files(cache)} == sound


def goes_on_or_says_what_to_set(name, epoch, expected):
    """Indexes can stay in memory. Shards cannot."""
    with warnings.catch_warnings(record=True) as caught, nothing_leaks():
        warnings.simplefilter("always", LitDataWarning)
        if name == "cached shards":
            with pytest.raises(LitDataError, match=r"Cannot keep .* Set `cache_dir`"):
                epoch()
        else:
            assert epoch() == expected
            assert "Set `cache_dir`" in str(caught[-1].message)


def test_a_full_folder(name, epoch, expected, cache):
    def work():
        disk = SmallDisk(cache, 4096 * PAGE)
        disk.fill()
        goes_on_or_says_what_to_set(name, epoch, expected)
        assert not list(cache.rglob("*.partial"))
        disk.free()
        assert epoch() == expected

    in_child(work)


@each_kind_of_file
def test_a_limit_that_cuts_each_write_short(name, epoch, expected):
    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        goes_on_or_says_what_to_set(name, epoch, expected)

    in_child(work)


def test_an_empty_read_only_folder(name, epoch, expected, cache):
    def work():
        SmallDisk(cache, PAGE).make_read_only()
        goes_on_or_says_what_to_set(name, epoch, expected)

    in_child(work)


def test_a_read_only_folder_that_was_filled_earlier_is_used(epoch, expected, cache):
    def work():
        disk = SmallDisk(cache, 4096 * PAGE)
        epoch()
        disk.make_read_only()
        return epoch()  # A warning would be an error.

    assert in_child(work) == expected
