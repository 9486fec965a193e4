"""Sending a request a second time when it seems to hang, and taking the first answer.

One that is slow must not be doubled, as that only makes a busy link busier. So a request hangs if
for a while none of its bytes have arrived, and no other request of the process has been answered.
"""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

SILENCE = 2.0
"""The seconds of that while. They double each time that the same request is sent again."""


class _Request(Coroutine[Any, Any, T]):
    """A back end's coroutine, which the event loop resumes whenever bytes arrive for it."""

    any_answered = 0.0

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine, self.heard = coroutine, time.monotonic()

    def send(self, value: Any) -> Any:
        self.heard = math.inf  # Its own work, such as starting a client, is no silence.
        try:
            return self._coroutine.send(value)
        finally:
            self.heard = time.monotonic()

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, T]:
        return self._coroutine.__await__()


def first_answer(ask: Callable[[], Coroutine[Any, Any, T]], loop: asyncio.AbstractEventLoop) -> T:
    """Run a request on another thread's event loop, and again for as long as it hangs."""
    answers: SimpleQueue[Future[T]] = SimpleQueue()
    sent: dict[Future[T], _Request[T]] = {}

    def patience() -> float:
        heard = max(_Request.any_answered, *(request.heard for request in sent.values()))
        return heard + SILENCE * 2.0 ** (len(sent) - 1) - time.monotonic()

    try:
        while True:
            if not sent or patience() <= 0:
                future = asyncio.run_coroutine_threadsafe(request := _Request(ask()), loop)
                sent[future] = request
                future.add_done_callback(answers.put)
            with suppress(Empty):
                answer = answers.get(timeout=min(max(patience(), 0), SILENCE))
                if len(sent) == 1:  # Else requests that hang together would put each other off.
                    _Request.any_answered = time.monotonic()
                return answer.result()
    finally:
        for future in sent:
            future.cancel()
