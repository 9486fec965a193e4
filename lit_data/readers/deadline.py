"""Giving up on a call into native code that does not return."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class DeadlineError(Exception):
    """The call is still running."""


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Return what a function returns, or raise what it raises. With 0 seconds, wait for ever.

    A signal cannot interrupt native code, so the function runs on a thread of its own. It must
    release the GIL while it works, as FFmpeg's bindings do.

    Raises:
        DeadlineError: If time runs out. The thread is abandoned, and ends with the process.
    """
    if not seconds:
        return function()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="lit_data-decode", daemon=True)
    thread.start()
    thread.join(min(seconds, threading.TIMEOUT_MAX))
    if not outcome.done():
        raise DeadlineError
    return outcome.result()
