"""Killed processes, a full /dev/shm, and loops that are left early."""

import os
import resource
import signal
import time
import warnings
from functools import cache
from itertools import islice
from pathlib import Path

import psutil
import pytest
from torch.utils.data._utils import signal_handling

from lit_data import LitDataError, LoaderOptions
from tests.faults.support import FORK, PATIENCE, Job, SmallDisk, in_child, nothing_leaks
from tests.storage.remote.support import wait_until
from tests.support import digest, digests
from tests.toy import ToyData

STEPS = 10
PAGE = resource.getpagesize()


def loader_of(num_workers, transform=None, **options):
    data = ToyData(num_workers=num_workers, transform=transform, loader=LoaderOptions(**options))
    return data.train_dataloader()


@cache
def sequence(count, transform=None):
    return digests(loader_of(0, transform, steps_per_epoch=count))


def with_long_text(sample, rng):
    """Make a batch too long for the pipe, so that its worker waits in the middle of a message."""
    return sample | {"text": rng.bytes(2**16).hex()}


def is_writing(process):
    places = Path(f"/proc/{process.pid}/task").glob("*/wchan")
    return any("pipe_write" in place.read_text() for place in places)


def writing_worker(parent):
    """Wait for a worker to be stuck on the full pipe. Where Linux does not tell, guess."""
    deadline = time.monotonic() + 5
    while not (found := list(filter(is_writing, parent.children()))):
        if time.monotonic() > deadline:
            return parent.children()[0]
        time.sleep(0.01)
    return found[0]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("persistent", "background", "signalled"),
    [(True, 0, True), (True, 2, False), (False, 0, False), (False, 2, True)],  # Every pair.
)
def test_a_worker_killed_in_mid_message_is_an_error_and_the_next_epoch_goes_on(
    persistent, background, signalled
):
    def work():
        options = {"persistent_workers": persistent, "background_prefetch": background}
        loader, seen = loader_of(2, with_long_text, **options), []
        # As the first DataLoader does. An earlier Trainer may have removed it behind torch's back.
        signal_handling._SIGCHLD_handler_set = False
        signal_handling._set_SIGCHLD_handler()

        def train():
            for batch in loader:
                seen.append(digest(batch))
                if len(seen) == 2:
                    time.sleep(0.1 * background)  # For the thread to fill its queue.
                    worker = writing_worker(psutil.Process())
                    if not signalled:  # As with a fork server, whose children are not ours.
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    worker.kill()
                    wait_until(lambda: not signalled)  # torch's handler raises in here.

        with pytest.raises(RuntimeError, match="DataLoader worker"):
            train()
        return seen + digests(loader), len(seen)

    def watched():
        with nothing_leaks():
            return work()

    served, before_the_error = in_child(watched)
    assert served == sequence(before_the_error + STEPS, with_long_text)


def test_an_error_that_is_kept_keeps_no_worker():
    def die(sample, rng):
        if sample["record"] == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        return sample

    def work():
        for persistent in (True, False):
            loader = loader_of(2, die, persistent_workers=persistent, steps_per_epoch=50)
            with pytest.raises(RuntimeError, match="DataLoader worker") as kept:
                list(loader)
            assert kept.tb
            assert not psutil.Process().children()

    in_child(work)


def test_the_workers_of_a_killed_job_end_even_in_mid_message():
    started = FORK.Event()

    def work():
        batches = iter(loader_of(2, with_long_text))
        next(batches)
        started.set()
        time.sleep(PATIENCE)

    job = Job(work)
    try:
        assert started.wait(PATIENCE)
        parent = psutil.Process(job.process.pid)
        writing_worker(parent)
        workers = parent.children()
        assert len(workers) == 2
        parent.kill()
        wait_until(lambda: all(map(has_ended, workers)))
    finally:
        job.end()


@pytest.mark.parametrize("free_pages", [0, 12], ids=["no worker starts", "one starts"])
def test_a_full_dev_shm_is_named_and_once_it_is_freed_the_loader_works(free_pages):
    def work():
        disk = SmallDisk("/dev/shm", 64 * PAGE)
        disk.fill(leaving=free_pages * PAGE)
        loader = loader_of(2)
        with nothing_leaks(), pytest.raises(LitDataError, match=r"/dev/shm.*--shm-size"):
            next(iter(loader))
        disk.free()
        return digests(loader)

    assert in_child(work) == sequence(STEPS)


@pytest.mark.parametrize("memfd", [True, False], ids=["memfd", "no memfd"])
@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="this Python was built without it")
def test_dev_shm_may_fill_once_the_workers_have_started(memfd):
    def enlarged(sample, rng):
        return sample | {"image": sample["image"].repeat(1, 100, 100)}

    def work():
        SmallDisk("/dev/shm", 16 * PAGE)  # Enough for the workers' locks, and not for a batch.
        if not memfd:
            del os.memfd_create
            warnings.filterwarnings("ignore", "No shared memory")
        with nothing_leaks():
            return digests(loader_of(2, enlarged))

    assert in_child(work) == sequence(STEPS, enlarged)


@pytest.mark.slow
@pytest.mark.parametrize("background", [0, 2])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_many_breaks_lose_no_batch_and_leak_nothing(num_workers, background):
    def work():
        with nothing_leaks():
            loader = loader_of(num_workers, background_prefetch=background)
            served = [name for _ in range(50) for name in digests(islice(loader, 1))]
            del loader
        return served

    assert in_child(work) == sequence(50)


@pytest.mark.parametrize("background", [0, 2])
def test_breaks_that_each_end_their_workers_leak_nothing(background):
    def work():
        loader = loader_of(1, background_prefetch=background, persistent_workers=False)
        with nothing_leaks():
            return [name for _ in range(5) for name in digests(islice(loader, 2))]

    assert in_child(work) == sequence(10)
