"""Timing loaders in their steady state."""

import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass
from functools import partial
from itertools import islice
from statistics import mean, median
from typing import Any

import torch

from benchmarks.processes import cpu_seconds, in_fork, in_forks, worker_mb

Batch = Mapping[str, Any]
Build = Callable[[], Iterable[Batch]]
_WARM_UP_BATCHES = 4  # For each worker. By then a pool of batch buffers has stopped growing.
_MEMORY_READINGS = 3


@dataclass(frozen=True)
class Measurement:
    """One turn of a loader.

    Attributes:
        rate: Samples a second.
        cpu_ms: CPU time a sample, of the workers and the consumer together.
        worker_mb: The largest worker's memory, with the shared memory of its batches.
        start_s: Seconds from building the loader to its first batch.
    """

    rate: float
    cpu_ms: float
    worker_mb: float
    start_s: float


def take_turns(loaders: Mapping[str, Build], options: Namespace) -> dict[str, list[Measurement]]:
    """Measure loaders in turn, each time in a fresh fork. Each round begins with another."""
    turns: dict[str, list[Measurement]] = {name: [] for name in loaders}
    names = list(loaders)
    for number in range(options.rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            turn = partial(measure, loaders[name], options.workers, options.seconds)
            turns[name].append(in_fork(turn))
    return turns


def medians(turns: list[Measurement]) -> Measurement:
    """Return the median of each figure."""
    return Measurement(*map(median, zip(*map(astuple, turns), strict=True)))


def speed_ratio(turns: list[Measurement], others: list[Measurement]) -> str:
    """Compare rates round by round, and return the median ratio with the least and greatest."""
    ratios = [turn.rate / other.rate for turn, other in zip(turns, others, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def measure(build: Build, workers: int, seconds: float) -> Measurement:
    """Start a loader, warm it up, and consume it for a while, epoch after epoch."""
    started = time.perf_counter()
    batches = endless(build())
    consume(batches, 1)
    start_s = time.perf_counter() - started
    consume(batches, _WARM_UP_BATCHES * workers - 1)

    samples, cpu_before, started = 0, cpu_seconds(), time.perf_counter()
    while not samples or time.perf_counter() - started < seconds:
        # Workers tend to deliver together, so only whole rounds of them give a true rate.
        samples += consume(batches, workers)
    elapsed, cpu = time.perf_counter() - started, cpu_seconds() - cpu_before

    memory = 0.0
    for _ in range(_MEMORY_READINGS):
        consume(batches, 1)
        memory = max(memory, worker_mb())
    return Measurement(samples / elapsed, 1000 * cpu / samples, memory, start_s)


def cpu_ms_of(work: Callable[[int], Any], options: Namespace) -> float:
    """Return the CPU time of some work on a numbered sample, with as many busy cores as workers.

    Cores share caches and may be threads of one core, so work is cheaper on an idle machine.
    """

    def cpu_ms() -> float:
        work(0)
        samples, started = 0, time.process_time()
        while not samples or time.process_time() - started < options.seconds / 4:
            work(samples)
            samples += 1
        return 1000 * (time.process_time() - started) / samples

    return median(mean(in_forks([cpu_ms] * options.workers)) for _ in range(options.rounds))


def endless(loader: Iterable[Batch]) -> Iterator[Batch]:
    """Yield a loader's batches, epoch after epoch."""
    while True:
        batches = iter(loader)
        yield next(batches)  # An empty epoch raises here, and does not loop for ever.
        yield from batches


def consume(batches: Iterator[Batch], count: int) -> int:
    """Take some batches, read every tensor as a copy to a device would, and count the samples."""
    samples = 0
    for batch in islice(batches, count):
        for tensor in tensors_in(batch):
            tensor.flatten().view(torch.uint8).numpy().max(initial=0)
        samples += len(batch["sample_id" if "sample_id" in batch else "image"])
    return samples


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors of a batch and of its dictionaries."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from tensors_in(item)
