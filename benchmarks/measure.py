"""Timing a loader in its steady state."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

from benchmarks.job import Job

WARM_UP_BATCHES = 12


@dataclass(frozen=True)
class Measurement:
    """One timed stretch.

    Attributes:
        rate: Samples a second.
        cpu_ms: CPU time a sample, of the workers and the consumer together.
        worker_mb: A worker's private memory, which leaves out what it shares.
        start_s: Seconds from building the loader to its first batch.
    """

    rate: float
    cpu_ms: float
    worker_mb: float
    start_s: float


def plain_loader(job: Job, batch_size: int, num_workers: int) -> DataLoader:
    """Put the baseline in a DataLoader, with persistent workers as ours has."""
    batching = {"batch_size": batch_size, "shuffle": True, "drop_last": True}
    return DataLoader(
        job.baseline,
        **({"batch_sampler": job.batches(batch_size)} if job.batches else batching),
        collate_fn=job.collate,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
    )


def measure(build: Callable[[], Iterable[Any]], seconds: float) -> Measurement:
    """Start a loader, warm it up, and consume it for a while, epoch after epoch."""
    started = time.perf_counter()
    batches = chain.from_iterable(repeat(build()))
    _consume(next(batches))
    start_s = time.perf_counter() - started
    for _ in range(WARM_UP_BATCHES):
        _consume(next(batches))

    workers = psutil.Process().children()
    samples, cpu_before, started = 0, _cpu_seconds(workers), time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        samples += _consume(next(batches))
    return Measurement(
        rate=samples / elapsed,
        cpu_ms=1000 * (_cpu_seconds(workers) - cpu_before) / samples,
        worker_mb=max((worker.memory_full_info().uss for worker in workers), default=0) / 1e6,
        start_s=start_s,
    )


def floor_ms(job: Job, seconds: float) -> float:
    """Return the CPU time that decoding alone takes for a sample."""
    samples, started = 0, time.process_time()
    while (elapsed := time.process_time() - started) < seconds:
        job.decode(samples)
        samples += 1
    return 1000 * elapsed / samples


def _consume(batch: Mapping[str, Any]) -> int:
    """Read every tensor, as a copy to a device would, and count the samples."""
    for tensor in _tensors(batch):
        tensor.flatten().view(torch.uint8).numpy().max(initial=0)
    return len(batch["image"])


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from _tensors(item)


def _cpu_seconds(workers: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in [psutil.Process(), *workers])
