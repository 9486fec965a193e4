"""Letting a batch's samples wait for the network together.

Each sample is loaded by ordinary blocking code. When it has to wait for a server, another thread
begins the next sample. Only one of them runs at a time, so they need no locks of their own and
use one core, and local data never starts a thread.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

IN_FLIGHT = 32
"""How many requests a process has under way at once."""

THREAD_NAME = "lit_data-overlap"


class _Turns:
    """Some calls, and the right to run one of them."""

    def __init__(self, calls: Iterable[Callable[[], Any]], width: int) -> None:
        self.width = width
        self.turn = threading.Semaphore(0)  # The thread that made this has it first.
        self.unstarted = deque((Future[Any](), call) for call in calls)
        self.helpers: list[threading.Thread] = []

    def results(self, futures: deque[Future[Any]]) -> Iterator[Any]:
        while futures:
            while self.unstarted and not futures[0].done():
                self._run_next()
            if not futures[0].done():
                _wait_for(futures[0])
            yield futures.popleft().result()

    def add_helper(self) -> None:
        if self.unstarted and len(self.helpers) + 1 < self.width:
            self.helpers.append(threading.Thread(target=self._help, name=THREAD_NAME, daemon=True))
            self.helpers[-1].start()

    def _help(self) -> None:
        with self.turn, _taking(self):
            while self.unstarted:
                self._run_next()

    def _run_next(self) -> None:
        future, call = self.unstarted.popleft()
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


class _ThisThread(threading.local):
    turns: _Turns | None = None


_this_thread = _ThisThread()


@contextmanager
def overlapped(calls: Iterable[Callable[[], T]], width: int = IN_FLIGHT) -> Iterator[Iterator[T]]:
    """Give the results of some calls in order, while up to `width` of them wait at once."""
    turns = _Turns(calls, width)
    try:
        with _taking(turns):
            yield turns.results(deque(future for future, _ in turns.unstarted))
    finally:
        turns.unstarted.clear()
        turns.turn.release()
        for helper in turns.helpers:
            helper.join()


@contextmanager
def waiting() -> Iterator[None]:
    """Let other calls of `overlapped` run during a block, which must be safe beside them."""
    if (turns := _this_thread.turns) is None:
        yield
        return
    turns.add_helper()
    turns.turn.release()
    try:
        with uninterrupted():
            yield
    finally:
        turns.turn.acquire()


def uninterrupted() -> AbstractContextManager[None]:
    """Keep the turn during a block. Hold no lock without it, as the next call may want that too."""
    return _taking(None)


def overlap_width() -> int:
    """Return how many calls may wait beside each other here, or 0 outside `overlapped`."""
    return _this_thread.turns.width if _this_thread.turns else 0


def _wait_for(future: Future[Any]) -> None:
    with waiting():
        wait([future])


@contextmanager
def _taking(turns: _Turns | None) -> Iterator[None]:
    before, _this_thread.turns = _this_thread.turns, turns
    try:
        yield
    finally:
        _this_thread.turns = before


def in_threads(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Map a thread-safe function that waits for a server, a bounded number of items ahead."""
    remaining = iter(items)
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        begun = deque(pool.submit(function, item) for item in islice(remaining, 2 * IN_FLIGHT))
        try:
            while begun:
                begun += (pool.submit(function, item) for item in islice(remaining, 1))
                yield begun.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
