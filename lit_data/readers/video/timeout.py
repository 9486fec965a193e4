"""Limiting the time that decoding takes, without counting the time that reading takes."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

from lit_data.storage.overlap import join_fully

T = TypeVar("T")

_ask_caller: ContextVar[Callable[[Callable[[], Any]], Any] | None] = ContextVar(
    "ask_caller", default=None
)


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Return what a function returns, or raise what it raises. With 0 seconds, wait for ever.

    A signal cannot interrupt native code, so the function runs on a thread of its own. It must
    release the GIL while it works, as FFmpeg's bindings do.

    Raises:
        TimeoutError: If time runs out. The thread is abandoned, and ends with the process or at
            its next call of `untimed`.
    """
    if not seconds:
        return function()
    outcome: Future[T] = Future()
    requests: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
    replies: SimpleQueue[Future[Any] | None] = SimpleQueue()

    def ask_caller(request: Callable[[], Any]) -> Any:
        requests.put(request)
        if (reply := replies.get()) is None:
            replies.put(None)
            raise CancelledError
        return reply.result()

    def run() -> None:
        _ask_caller.set(ask_caller)
        _fulfil(outcome, function)
        requests.put(None)

    target = partial(copy_context().run, run)
    (thread := threading.Thread(target=target, name="lit_data-decode", daemon=True)).start()
    deadline = time.monotonic() + min(seconds, threading.TIMEOUT_MAX / 2)
    try:
        with suppress(Empty):
            while request := requests.get(timeout=max(0, deadline - time.monotonic())):
                paused_at = time.monotonic()
                replies.put(_fulfil(Future(), request))
                deadline += time.monotonic() - paused_at
            join_fully(thread)
    finally:
        replies.put(None)
    return outcome.result(timeout=0)


def untimed(function: Callable[[], T]) -> T:
    """Call a function on the thread that called `call_within`, and stop the clock meanwhile.

    Files must be read in this way, as only that thread's requests overlap with other samples'.
    """
    ask_caller = _ask_caller.get()
    return cast(T, ask_caller(function)) if ask_caller else function()


def _fulfil(future: Future[T], function: Callable[[], T]) -> Future[T]:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
    return future
