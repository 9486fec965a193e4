"""Timing a Trainer's waits for data. Like `trainer_link.py`, it uses semi-private members."""

from time import perf_counter
from typing import Any, cast

from lightning.pytorch import Trainer


class FetchTimer:
    """Adds up how long a Trainer waits for training batches, until it is detached.

    No public hook would do: between two batches Lightning also logs and saves checkpoints.

    Attributes:
        seconds: The sum so far.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.seconds = self._began = 0.0
        self._loop = cast(Any, trainer.fit_loop.epoch_loop)
        self._loop._on_before_fetch, self._loop._on_after_fetch = self._start, self._stop

    def detach(self) -> None:
        """Leave the Trainer as it was."""
        del self._loop._on_before_fetch, self._loop._on_after_fetch

    def _start(self) -> None:
        type(self._loop)._on_before_fetch(self._loop)
        self._began = perf_counter()

    def _stop(self) -> None:
        self.seconds += perf_counter() - self._began
        type(self._loop)._on_after_fetch(self._loop)
