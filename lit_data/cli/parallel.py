"""Spreading the tools' work over processes that start as a loader's workers do."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch.utils.data import DataLoader, Dataset

from lit_data.core.workers import Workers, one_torch_thread, torch_arguments
from lit_data.errors import LitDataError
from lit_data.options import LoaderOptions

T = TypeVar("T")


def available_cpus() -> int:
    """Count the cores that this process may use, which under SLURM are not all."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(
    function: Callable[[Any], T], items: Iterable[Any], workers: int, options: LoaderOptions
) -> Iterator[T]:
    """Yield a function's result for each item, in order.

    Unlike an executor's `map`, it sends the function to each worker once, and takes items no
    faster than it gives results.
    """
    if not workers:
        with one_torch_thread():
            yield from map(function, items)
        return
    options = replace(options, pin_memory=False, persistent_workers=False, prefetch_factor=4)
    loader = DataLoader(_Calls(function), sampler=items, **torch_arguments(options, workers))
    results = Workers(loader)
    try:
        for result in results:
            if isinstance(result, LitDataError):
                raise result
            yield result
    finally:
        results.stop()


def call_job(jobs: Sequence[Callable[[], object]], number: int) -> None:
    """Run one of some jobs for its effect, so that only a number travels to the worker."""
    jobs[number]()


class _Calls(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, item: Any) -> Any:
        try:
            return self.function(item)
        except LitDataError as error:
            return error  # As a value, so that users see its message and not a worker's traceback.
