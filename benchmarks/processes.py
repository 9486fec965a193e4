"""Forks to measure in, and what a process and its workers use. Memory is read as Linux tells it."""

import gc
import multiprocessing
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil

T = TypeVar("T")
_SHARED_MEMORY = ("/memfd:", "/dev/shm/")


def in_fork(function: Callable[[], T]) -> T:
    """Call a function in a fork, so that it leaves no threads, caches or heap to the next."""
    return in_forks([function])[0]


def in_forks(functions: Sequence[Callable[[], T]]) -> list[T]:
    """Call some functions at once, each in a fork, and return their results."""
    context, started = multiprocessing.get_context("fork"), []
    for function in functions:
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_send_result, args=(function, sender))
        process.start()
        sender.close()
        started.append((process, receiver))
    try:
        return [receiver.recv() for _, receiver in started]
    except EOFError:
        raise RuntimeError("A measurement failed. Its own error is printed above.") from None
    finally:
        for process, _ in started:
            process.join()


def cpu_seconds() -> float:
    """Return the CPU time of this process's threads and of its workers, living or ended."""
    own = psutil.Process()
    living = sum(sum(worker.cpu_times()[:2]) for worker in own.children())
    return time.process_time() + living + sum(own.cpu_times()[2:4])


def memory_mb(process: psutil.Process) -> float:
    """Return what a process adds to the machine: its private pages and its shared batch memory.

    Pages that a fork inherited and has not written are left out, and so are mapped files, which
    all processes share and the system can drop.
    """
    regions = process.memory_maps()
    shared = sum(region.rss for region in regions if region.path.startswith(_SHARED_MEMORY))
    private = sum(
        min(region.private_dirty, region.anonymous)
        for region in regions
        if not region.path.startswith(_SHARED_MEMORY)
    )
    return (shared + private) / 1e6


def worker_mb() -> float:
    """Return the memory of this process's largest worker, or 0 if it has none."""
    return max(map(memory_mb, psutil.Process().children()), default=0)


def own_mb(field: Literal["VmRSS", "VmHWM", "RssAnon"]) -> float:
    """Return this process's resident memory: all, its peak since the fork, or all but files."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def reset_peak() -> None:
    """Let this process's peak memory start again from what it holds now."""
    Path("/proc/self/clear_refs").write_text("5")


def _send_result(function: Callable[[], Any], sender: Connection) -> None:
    gc.freeze()  # Else a collection copies the inherited objects, which would count as ours.
    result = function()
    gc.collect()  # Ends any loader's workers in good order.
    sender.send(result)
