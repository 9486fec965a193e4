"""Running work in threads and in worker processes.

`thread_map` is for calls that mostly wait, and `process_map` for calls that compute. The latter
starts its processes as a loader starts its `Workers`.
"""

import copy
import ctypes
import errno
import gc
import multiprocessing
import os
import platform
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lit_data.errors import LitDataError
from lit_data.progress import progress_bar

T = TypeVar("T")
U = TypeVar("U")

_POLL_SECONDS = 1.0
_WAITING, _HICCUP = 3, 0.005  # Calls wait if they take so many times their CPU time, and seconds.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_CAN_BLOCK = hasattr(signal, "pthread_sigmask")


def thread_map(
    function: Callable[[T], U],
    items: Iterable[T],
    threads: int = 32,
    *,
    ahead: int | None = None,
    when: bool | None = True,
) -> Generator[U, None, None]:
    """Yield a thread-safe function's result for each item, in order.

    Args:
        function: What to call.
        items: Its arguments. They are taken as they are needed.
        threads: How many calls run at once.
        ahead: How many results may wait to be taken; by default twice `threads`.
        when: If false, the calls run one by one on this thread, as suits files in the page cache.
            With None they do so until they turn out to wait, as on a network file system.
    """
    if when is False:
        yield from map(function, items)
        return
    remaining = iter(items)
    while not when:
        wall, cpu = time.perf_counter(), time.thread_time()
        if not (results := list(map(function, islice(remaining, threads)))):
            return
        when = time.perf_counter() - wall > _WAITING * (time.thread_time() - cpu) + _HICCUP
        yield from results
    pool = ThreadPoolExecutor(threads)
    try:
        begun = deque(pool.submit(function, i) for i in islice(remaining, ahead or 2 * threads))
        while begun:
            begun += (pool.submit(function, item) for item in islice(remaining, 1))
            yield begun.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def process_map(
    function: Callable[[T], U],
    items: Iterable[T],
    workers: int,
    start_method: str | None = None,
    *,
    timeout: float = 0,
) -> Generator[U, None, None]:
    """Yield a function's result for each item, in order. Close the generator to stop early.

    Args:
        function: What to call. It is sent to each process once.
        items: Its arguments. They are taken as they are needed.
        workers: How many processes to start. With 0 the calls run in this one.
        start_method: The user's `multiprocessing_context`.
        timeout: Seconds to wait for a result. 0 waits for ever, as a call may be a long download.
    """
    if not workers:
        with one_torch_thread():
            yield from map(function, items)
        return
    loader = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=items,
        num_workers=workers,
        collate_fn=unchanged,
        timeout=timeout,
        worker_init_fn=prepare_worker,
        multiprocessing_context=start_method,
        generator=torch.Generator(),  # Else starting workers would draw from the global one.
        prefetch_factor=4,
    )
    results = Workers(loader)
    try:
        for result in results:
            if isinstance(result, LitDataError):
                raise result
            yield result
    finally:
        results.stop()


def run_jobs(
    title: str, jobs: Sequence[Callable[[], object]], workers: int, start_method: str | None
) -> None:
    """Run calls that fill caches through `process_map`, behind a progress bar."""
    workers = min(workers, len(jobs))
    numbers = range(len(jobs))  # The jobs reach a worker once, and then only their numbers do.
    done = process_map(
        partial(_run_job, jobs), numbers, workers if workers > 1 else 0, start_method
    )
    with closing(done), progress_bar(title, "shards", done, len(jobs)) as bar:
        for _ in bar:
            pass


def _run_job(jobs: Sequence[Callable[[], object]], number: int) -> None:
    jobs[number]()


class _Calls(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, item: Any) -> Any:
        try:
            return self.function(item)
        except LitDataError as error:
            return error  # As a value, so that users see its message and not a worker's traceback.


def available_cpus() -> int:
    """Count the cores that this process may use, which under SLURM are not all."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Keep torch to one thread, as in a worker. A process forked after it starts more hangs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause garbage collection, which a batch's many small objects would keep setting off."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def reuse_freed_memory() -> None:
    """Spare the user's own process most page faults, without changing how it allocates.

    Once it has freed a block this large, glibc keeps smaller ones for reuse instead of returning
    them to the kernel.
    """
    np.empty(2**25 - 2**16, np.uint8)


# Worker processes


class Workers(_MultiProcessingDataLoaderIter):
    """A DataLoader's worker processes, started and stopped so that none hangs.

    If one dies, a `RuntimeError` says so, as with any DataLoader.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._workers, self._shutdown = [], True  # What `stop` needs if starting fails.
        signals, loader = _signals_to_ignore(), copy.copy(loader)
        loader.worker_init_fn = partial(_start_worker, signals, loader.worker_init_fn)
        context = loader.multiprocessing_context or multiprocessing
        try:
            # A fork must not collect this process's garbage, which may hold CUDA's memory.
            with _blocked(signals, context.get_start_method()), collector_paused():
                super().__init__(loader)
        except OSError as error:
            self._shutdown = True
            for worker in self._workers:
                worker.kill()
                worker.join()
            if error.errno not in (errno.ENOSPC, errno.EROFS):
                raise
            raise LitDataError(
                f"Cannot start workers, whose locks need a little of /dev/shm: {error.strerror}. "
                "Free some of it, raise Docker's --shm-size, or set `num_workers=0`."
            ) from error
        if os.name == "posix":
            results: Any = self._worker_result_queue
            results._recv_bytes = _ResultPipe(results._reader, self._workers).recv_bytes

    def are_alive(self) -> bool:
        """Tell whether no worker has died."""
        return all(worker.is_alive() for worker in self._workers)

    def stop(self) -> None:
        """End the workers now, even if a traceback still refers to them, as in a notebook."""
        self._shutdown_workers()

    def _shutdown_workers(self) -> None:
        was_running = not self._shutdown
        super()._shutdown_workers()
        if was_running and self._shutdown:  # Older torch leaves those that it terminates unreaped.
            for worker in self._workers:
                worker.join(_POLL_SECONDS)

    def _try_get_data(self, timeout: float = _POLL_SECONDS) -> tuple[bool, Any]:
        """Wait a second at a time, as torch looks for dead workers only between waits."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                arrived, data = super()._try_get_data(min(timeout, _POLL_SECONDS))
            except (ConnectionError, EOFError, FileNotFoundError) as error:
                # It was handing over a segment, and is not yet listed as dead.
                raise RuntimeError("A DataLoader worker exited unexpectedly") from error
            if not arrived and self._pin_memory and not self._pin_memory_thread.is_alive():
                raise LitDataError(
                    "The thread that pins batches has died. Mend the error that it printed, or "
                    "set `pin_memory=False`."
                )
            if arrived or not self._timeout:
                return arrived, data
            if time.monotonic() >= deadline:
                raise LitDataError(
                    f"No worker delivered a batch within {timeout:g} seconds. Check the storage "
                    "and the `transform`, or raise `timeout`."
                )


class _ResultPipe(Connection):  # type: ignore[type-arg, unused-ignore]
    """The pipe from the workers. It never waits for the rest of a dead worker's message."""

    def __init__(self, pipe: Any, workers: Sequence[BaseProcess]) -> None:
        super().__init__(os.dup(pipe.fileno()), writable=False)
        self._workers = workers
        self._poller = select.poll()  # `Connection.poll` would build one for each read.
        self._poller.register(self, select.POLLIN)

    def _recv(self, size: int) -> Any:
        return super()._recv(size, self._read)  # type: ignore[misc]

    def _read(self, descriptor: int, size: int) -> bytes:
        while not self._poller.poll(1000 * _POLL_SECONDS):
            if not all(worker.is_alive() for worker in self._workers):
                raise EOFError
        return os.read(descriptor, size)


def unchanged(batch: T) -> T:
    """Return the argument. It is the `collate_fn` of a dataset that makes whole batches."""
    return batch


def _start_worker(
    signals: frozenset[int], prepare: Callable[[int], None] | None, worker_id: int
) -> None:
    _ignore(signals)
    # Otherwise the collector would write to, and so copy, every page inherited from the parent.
    gc.freeze()
    gc.enable()  # The parent had it paused.
    if prepare:
        prepare(worker_id)


def prepare_worker(worker_id: int) -> None:
    """Tune a new worker process for speed, and tie it to its parent. It is a `worker_init_fn`."""
    # Workers are the parallelism. Unlike 1, 0 does not wait for threads that a fork left behind.
    cv2.setNumThreads(0)
    # glibc would return each large block to the kernel, and the next image would fault it in again.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
    _end_with_parent()


def _end_with_parent() -> None:
    """Make this worker end when its parent does, whatever it is doing or waiting for."""

    def watch(parent: BaseProcess) -> None:
        parent.join()
        os._exit(1)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=watch, args=(parent,), daemon=True).start()


# Signals. A scheduler signals every process of a job. A forked worker would run the handlers that
# it inherited, on its stale copy of the run, and any other worker would die. So workers ignore
# those signals, and leave them to the main process.


def _signals_to_ignore() -> frozenset[int]:
    """Return the signals that this process handles, and those that schedulers use by default."""
    if not _CAN_BLOCK:
        return frozenset()
    handled = set(filter(_is_handled, signal.valid_signals()))
    # Each process needs its own handlers of these.
    handled -= {signal.SIGCHLD, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV}
    if not hasattr(signal, "sigwaitinfo"):
        handled.discard(signal.SIGTERM)
    return frozenset(handled | {signal.SIGUSR1, signal.SIGUSR2})


@contextmanager
def _blocked(signals: frozenset[int], start_method: str) -> Iterator[None]:
    """Block signals in the processes that start within a block, until they call `_ignore`."""
    if not signals:
        yield
        return
    if start_method == "forkserver":  # It would pass the block on to other code's processes too.
        signals -= {signal.SIGINT, signal.SIGTERM}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        if start_method != "fork":
            resource_tracker.ensure_running()  # Its start lifts the block on SIGINT and SIGTERM.
            signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _ignore(signals: frozenset[int]) -> None:
    """Make this worker ignore signals, including any that came while they were blocked."""
    if not signals:
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ignored = signals - {signal.SIGTERM}
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ignored)
    if signal.SIGTERM in signals:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_end_on_parents_sigterm, daemon=True).start()


def _is_handled(number: int) -> bool:
    handler = signal.getsignal(number)
    return callable(handler) and handler is not signal.default_int_handler


def _end_on_parents_sigterm() -> None:
    """Exit on a SIGTERM from the parent, which is how that ends its workers. Ignore any other."""
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
        pass
    os._exit(0)
