"""Leaving a job's signals to its main process.

A scheduler signals every process of a job. A forked worker would run the handlers that it has
inherited, on its stale copy of the run, and any other worker would die.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker

Signals = frozenset[int]

_CAN_BLOCK = hasattr(signal, "pthread_sigmask")


def signals_to_outlive() -> Signals:
    """Return the signals that this process handles, and those that schedulers use by default."""
    if not _CAN_BLOCK:
        return frozenset()
    handled = set(filter(_is_handled, signal.valid_signals()))
    handled -= {signal.SIGCHLD, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV}  # A process's own.
    if not hasattr(signal, "sigwaitinfo"):
        handled.discard(signal.SIGTERM)
    return frozenset(handled | {signal.SIGUSR1, signal.SIGUSR2})


@contextmanager
def held_back(signals: Signals, start_method: str) -> Iterator[None]:
    """Block signals in the processes that start within a block, until they call `outlive`."""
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


def outlive(signals: Signals) -> None:
    """Make this worker ignore signals, including any that came while they were held back."""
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
    """SIGTERM cannot just be ignored: it is also how the parent ends its workers when it exits."""
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
        pass
    os._exit(0)
