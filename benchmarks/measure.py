"""Timing loaders in their steady state."""

import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import islice
from statistics import mean, median
from typing import Any, TypeVar

import torch

from benchmarks.processes import cpu_seconds, in_fork, in_forks, worker_mb

T = TypeVar("T")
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
    worker_mb: float = 0.0
    start_s: float = 0.0


def take_turns(loaders: Mapping[str, Build], options: Namespace) -> dict[str, list[Measurement]]:
    """Measure loaders in turn, all with the same workers and for as long."""
    turn = partial(measure, workers=options.workers, seconds=options.seconds)
    return in_turns({name: partial(turn, own) for name, own in loaders.items()}, options.rounds)


def in_turns(functions: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Call functions in turn, each time in a fresh fork. Each round begins with another.

    A fork's `torch.initial_seed()` is the round's number.
    """

    def seeded(name: str, seed: int) -> T:
        torch.manual_seed(seed)
        return functions[name]()

    results: dict[str, list[T]] = {name: [] for name in functions}
    names = list(functions)
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(in_fork(partial(seeded, name, number)))
    return results


def medians(turns: list[T]) -> T:
    """Return the median of each figure of some dataclasses."""
    return type(turns[0])(*map(median, zip(*map(astuple, turns), strict=True)))


def speed_ratio(turns: list[Measurement], others: list[Measurement]) -> str:
    """Compare rates round by round, and return the median ratio with the least and greatest."""
    return _spread([turn.rate / other.rate for turn, other in zip(turns, others, strict=True)])


def cpu_ratio(turns: list[Measurement], others: list[Measurement]) -> str:
    """Do the same for samples a second of CPU time."""
    return _spread([other.cpu_ms / turn.cpu_ms for turn, other in zip(turns, others, strict=True)])


def _spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def measure(build: Build, workers: int, seconds: float, least_samples: int = 1) -> Measurement:
    """Start a loader, warm it up, and consume it for a while, epoch after epoch."""
    started = time.perf_counter()
    batches = endless(build())
    take = partial(consume, batches, read=workers > 0)
    take(1)
    start_s = time.perf_counter() - started
    take(_WARM_UP_BATCHES * (workers or 1) - 1)

    def take_for_a_while() -> int:
        samples, end = 0, time.perf_counter() + seconds
        while samples < least_samples or time.perf_counter() < end:
            # Workers tend to deliver together, so only whole rounds of them give a true rate.
            samples += take(workers or 1)
        return samples

    turn, memory = timed(take_for_a_while), 0.0
    for _ in range(_MEMORY_READINGS if workers else 0):
        take(1)
        memory = max(memory, worker_mb())
    return replace(turn, worker_mb=memory, start_s=start_s)


def timed(work: Callable[[], int]) -> Measurement:
    """Time some work, which returns how many samples it went through."""
    cpu_before, started = cpu_seconds(), time.perf_counter()
    samples = work()
    elapsed, cpu = time.perf_counter() - started, cpu_seconds() - cpu_before
    return Measurement(samples / elapsed, 1000 * cpu / samples)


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


def consume(batches: Iterator[Batch], count: int, read: bool = True) -> int:
    """Take some batches, and count the samples.

    With `read`, read every tensor as a copy to a device would. That pays for mapping the shared
    memory in which a worker's batch arrives.
    """
    samples = 0
    for batch in islice(batches, count):
        for tensor in tensors_in(batch) if read else ():
            tensor.flatten().view(torch.uint8).numpy().max(initial=0)
        samples += len(
            next(batch[key] for key in ("sample_id", "image", "caption") if key in batch)
        )
    return samples


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors of a batch and of its dictionaries."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from tensors_in(item)
