"""Letting a batch's samples wait for the network together.

Each sample is loaded by ordinary blocking code. When it has to wait for a server, another thread
begins the next sample. Only one of them runs at a time, so they need no locks of their own and
use one core, and local data never starts a thread.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

IN_FLIGHT = 32
"""How many requests a process has under way at once."""

THREAD_NAME = "lit_data-overlap"
_ENDING_SECONDS = 10

Pending = deque[Future[Any]]
"""The results that some calls will have."""


class Overlap:
    """Calls of which up to `width` wait at once. They run only within `results`.

    Attributes:
        running: Held by the one thread that may run; outside `results`, by `owner`.
        waits: How often a call has waited.
        is_abandoned: Whether the user has interrupted it, so that no call may go on.
        owner: The thread that made it.
    """

    def __init__(self, width: int) -> None:
        self.width, self.waits, self.is_abandoned = width, 0, False
        self.running, self.owner = threading.Semaphore(0), threading.current_thread()
        self._unstarted: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._helpers: list[threading.Thread] = []
        self._idle, self._wake = 0, SimpleQueue[bool]()

    def submit(self, calls: Iterable[Callable[[], Any]]) -> Pending:
        """Add some calls."""
        added = [(Future[Any](), call) for call in calls]
        self._unstarted += added
        return deque(future for future, _ in added)

    @contextmanager
    def results(self, pending: Pending) -> Iterator[Iterator[Any]]:
        """Give the results of some calls in order. The first that failed raises its error."""
        with _running_in(self):
            yield map(self._result, (pending.popleft() for _ in range(len(pending))))

    def cancel(self) -> None:
        """Drop the calls that have not started."""
        self._unstarted.clear()

    def close(self) -> None:
        """Drop the calls that have not started, and wait for the others unless `is_abandoned`."""
        self.cancel()
        for _ in self._helpers:
            self._wake.put(False)
        self.running.release()
        for helper in () if self.is_abandoned else self._helpers:
            join_fully(helper)

    def hand_over(self) -> None:
        """Let another thread run, and wake or start one if there are calls to begin."""
        self.waits += 1
        if self._unstarted and not self._idle and len(self._helpers) + 1 < self.width:
            self._helpers.append(threading.Thread(target=self._help, name=THREAD_NAME, daemon=True))
            self._helpers[-1].start()
            self._idle += 1
        if self._unstarted and self._idle:
            self._idle -= 1
            self._wake.put(True)
        self.running.release()

    def _result(self, future: Future[Any]) -> Any:
        while self._unstarted and not future.done():
            self._run_next()
        if not future.done():
            _wait_for(future)
        return future.result()

    def _help(self) -> None:
        while self._wake.get():
            with self.running, _running_in(self):
                while self._unstarted:
                    self._run_next()
                self._idle += 1

    def _run_next(self) -> None:
        future, call = self._unstarted.popleft()
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            if isinstance(error, KeyboardInterrupt):
                raise


class _ThisThread(threading.local):
    overlap: Overlap | None = None
    around_wait: Callable[[], AbstractContextManager[None]] = nullcontext


_this_thread = _ThisThread()


@contextmanager
def overlapped(calls: Iterable[Callable[[], T]], width: int = IN_FLIGHT) -> Iterator[Iterator[T]]:
    """Give the results of some calls in order, and leave no thread behind."""
    with closing(Overlap(width)) as overlap, overlap.results(overlap.submit(calls)) as results:
        try:
            yield results
        except KeyboardInterrupt:  # Most likely the server hangs, and the others would wait on.
            overlap.is_abandoned = True
            raise


@contextmanager
def waiting() -> Iterator[None]:
    """Let other calls of an `Overlap` run during a block, which must be safe beside them."""
    if (overlap := _this_thread.overlap) is None:
        yield
        return
    with _this_thread.around_wait():
        overlap.hand_over()
        try:
            with uninterrupted():
                yield
        finally:
            overlap.running.acquire()
    if overlap.is_abandoned:
        raise CancelledError


@contextmanager
def around_waits(context: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """During a block, enter a context around each wait, as to hide state from the other calls."""
    before, _this_thread.around_wait = _this_thread.around_wait, context
    try:
        yield
    finally:
        _this_thread.around_wait = before


def runs_for_main_thread() -> bool:
    """Tell whether this is the main thread, or a helper of the main thread's `Overlap`."""
    overlap = _this_thread.overlap
    return (overlap.owner if overlap else threading.current_thread()) is threading.main_thread()


def uninterrupted() -> AbstractContextManager[None]:
    """Disable thread switching. Required while holding a lock, which the next call may want."""
    return _running_in(None)


def overlap_width() -> int:
    """Return how many calls may wait beside each other here, or 0 outside an `Overlap`."""
    return _this_thread.overlap.width if _this_thread.overlap else 0


def has_waited() -> bool:
    """Tell whether any call of the `Overlap` that this is part of has waited for a server."""
    return bool(_this_thread.overlap and _this_thread.overlap.waits)


def join_fully(thread: threading.Thread) -> None:
    """Wait for a thread, and on Linux also for the native destructors that run after it.

    Before Python 3.13, `join` returns while they run. OpenCV's holds a lock, and a worker that is
    forked at that moment hangs at its first resize.
    """
    thread.join()
    task, deadline = Path(f"/proc/self/task/{thread.native_id}"), time.monotonic() + _ENDING_SECONDS
    while task.exists() and time.monotonic() < deadline:
        time.sleep(1e-5)


def _wait_for(future: Future[Any]) -> None:
    with waiting():
        wait([future])


@contextmanager
def _running_in(overlap: Overlap | None) -> Iterator[None]:
    before, _this_thread.overlap = _this_thread.overlap, overlap
    try:
        yield
    finally:
        _this_thread.overlap = before
