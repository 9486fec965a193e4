"""The thread that fetches batches ahead of the training loop."""

import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch
from prefetch_generator import BackgroundGenerator

T = TypeVar("T")


@contextmanager
def fetched_ahead(items: Iterator[T], depth: int, pin_memory: bool) -> Iterator[Iterator[T]]:
    """Run an iterator up to `depth` items ahead of its consumer, for the length of a block."""
    if not depth:
        yield items
        return
    stopped = threading.Event()
    pins = pin_memory and torch.accelerator.is_available()
    device = torch.accelerator.current_device_index() if pins else None

    def until_stopped() -> Iterator[T]:
        if device:  # A new thread is on device 0, and torch pins on the thread's device.
            torch.accelerator.set_device_index(device)
        for item in items:
            yield item
            if stopped.is_set():
                return

    thread = BackgroundGenerator(until_stopped(), max_prefetch=int(depth))
    try:
        yield thread
    finally:
        # Left alone after a `break`, the thread would wait on its full queue for ever.
        stopped.set()
        while thread.is_alive() and thread is not threading.current_thread():
            with suppress(queue.Empty):
                thread.queue.get_nowait()
            thread.join(0.001)
