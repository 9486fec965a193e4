"""Worker processes, started and stopped so that none hangs."""

import copy
import errno
import gc
import multiprocessing
import os
import select
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lit_data.errors import LitDataError
from lit_data.loading.signals import Signals, held_back, outlive, signals_to_outlive
from lit_data.options import LoaderOptions

T = TypeVar("T")

_POLL_SECONDS = 1.0


class Workers(_MultiProcessingDataLoaderIter):
    """A set of workers. If one dies, a `RuntimeError` says so, as with any DataLoader."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._workers, self._shutdown = [], True  # What `stop` needs if starting fails.
        signals, loader = signals_to_outlive(), copy.copy(loader)
        loader.worker_init_fn = partial(_start_worker, signals, loader.worker_init_fn)
        context = loader.multiprocessing_context or multiprocessing
        try:
            with held_back(signals, context.get_start_method()):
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
        """End the workers now. A traceback that is kept, as in a notebook, would put that off."""
        self._shutdown_workers()

    def _shutdown_workers(self) -> None:
        was_running = not self._shutdown
        super()._shutdown_workers()
        if was_running and self._shutdown:  # Older torch leaves those that it terminates unreaped.
            for worker in self._workers:
                worker.join(_POLL_SECONDS)

    def _try_get_data(self, timeout: float = _POLL_SECONDS) -> tuple[bool, Any]:
        """Wait in short spells: torch checks that the workers are alive only after each."""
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


def should_pin(options: LoaderOptions) -> bool:
    """Tell whether batches should be pinned, as things stand now."""
    return torch.cuda.is_initialized() if options.pin_memory is None else options.pin_memory


def torch_arguments(options: LoaderOptions, num_workers: int) -> dict[str, Any]:
    """Return the arguments of `torch.utils.data.DataLoader` that the options stand for."""
    arguments: dict[str, Any] = {
        "batch_size": None,  # The dataset returns whole batches.
        "collate_fn": _unchanged,
        "generator": torch.Generator(),  # Else starting workers would draw from the global one.
        "num_workers": num_workers,
        "pin_memory": should_pin(options),
    }
    if num_workers:
        arguments |= {
            "multiprocessing_context": options.multiprocessing_context,
            "persistent_workers": options.persistent_workers,
            "prefetch_factor": options.prefetch_factor,
            "timeout": options.timeout,
            "worker_init_fn": _prepare_worker,
        }
    return arguments


def _start_worker(signals: Signals, prepare: Callable[[int], None] | None, worker_id: int) -> None:
    outlive(signals)
    if prepare:
        prepare(worker_id)


def _prepare_worker(worker_id: int) -> None:
    """Prepare a new worker process."""
    # Workers are the parallelism. Unlike 1, 0 does not wait for threads that a fork left behind.
    cv2.setNumThreads(0)
    # Otherwise the collector would write to, and so copy, every page inherited from the parent.
    gc.freeze()
    # Once it has freed a block this large, glibc keeps smaller ones for reuse instead of
    # returning them to the kernel, which spares each sample's temporaries their page faults.
    np.empty(31 * 2**20, np.uint8)
    _end_with_parent()


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Load as a worker would. Ranks that are forked after torch has started its threads hang."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _unchanged(answer: Any) -> Any:
    return answer


def _end_with_parent() -> None:
    """Make this worker end when its parent does, whatever it is doing or waiting for."""

    def watch(parent: BaseProcess) -> None:
        parent.join()
        os._exit(1)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=watch, args=(parent,), daemon=True).start()


def available_cpus() -> int:
    """Count the cores that this process may use, which under SLURM are not all."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(
    function: Callable[[Any], T],
    items: Iterable[Any],
    workers: int,
    options: LoaderOptions,
    timeout: float = 0,
) -> Generator[T, None, None]:
    """Yield a function's result for each item, in order, from processes that start as workers do.

    Unlike an executor's `map`, it sends the function to each worker once, and takes items no
    faster than it gives results. By default it waits for ever, as an item may be a long download.
    """
    if not workers:
        with one_torch_thread():
            yield from map(function, items)
        return
    options = replace(
        options, pin_memory=False, persistent_workers=False, prefetch_factor=4, timeout=timeout
    )
    loader = DataLoader(_Calls(function), sampler=items, **torch_arguments(options, workers))
    results = Workers(loader)
    try:
        for result in results:
            if isinstance(result, LitDataError):
                raise result
            yield result
    finally:
        results.stop()


class _Calls(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, item: Any) -> Any:
        try:
            return self.function(item)
        except LitDataError as error:
            return error  # As a value, so that users see its message and not a worker's traceback.
