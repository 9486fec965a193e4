"""torch's iterator over worker processes, mended so that no fault makes it hang."""

import errno
import multiprocessing
import os
import select
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lit_data.core.batch_reader import start_worker
from lit_data.errors import LitDataError

_POLL_SECONDS = 1.0


class Workers(_MultiProcessingDataLoaderIter):
    """A set of workers. If one dies, a `RuntimeError` says so, as with any DataLoader."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._workers, self._shutdown = [], True  # What `stop` needs if starting fails.
        try:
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


def start_loading(worker_id: int) -> None:
    """Prepare a loader's new worker process."""
    start_worker(worker_id)
    end_with_parent()


def end_with_parent() -> None:
    """Make this worker end when its parent does, whatever it is doing or waiting for."""

    def watch(parent: BaseProcess) -> None:
        parent.join()
        os._exit(1)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=watch, args=(parent,), daemon=True).start()
