"""`lit-data bench`: samples a second by worker count, and where the time goes."""

import json
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

from lit_data.checks import require_integer, require_number
from lit_data.cli.bench.profiler import ADVICE, time_by_place
from lit_data.cli.config import parse, tool_parser
from lit_data.cli.output import counted, show, table
from lit_data.datasets.layout import Batch
from lit_data.loading.trainer_link import Ranks
from lit_data.loading.workers import available_cpus
from lit_data.modules.base import BaseDataModule
from lit_data.modules.splits import splits_of
from lit_data.progress import progress_bar

_DESCRIPTION = """Time one rank's training loader, without a model, at several worker counts. Then
find where a sample's time goes: to reading, decoding, resizing and augmenting, your transform,
or normalising and collating."""
_ENDLESS_EPOCH = 2**40
_NEARLY_AS_FAST = 0.9
_FUNCTIONS_NAMED = 3


@dataclass(frozen=True)
class _Speed:
    workers: int
    samples_per_second: float
    batches_per_second: float
    first_batch_seconds: float


@dataclass(frozen=True)
class _Phase:
    name: str
    share: float
    milliseconds_per_sample: float
    functions: dict[str, float]


def bench(args: list[str]) -> None:
    """Run `lit-data bench`."""
    parser = tool_parser("bench", _DESCRIPTION)
    parser.add_argument(
        "--workers",
        type=int,
        nargs="+",
        help="The worker counts to try; by default 0, 1, 2, 4 and so on up to the cores.",
    )
    parser.add_argument("--seconds", type=float, default=5.0, help="How long to time each count.")
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    options, data = parse(parser, args)
    data.prepare_data()
    counts = [require_integer("workers", count, least=0) for count in options.workers or ()]
    counts = sorted(set(counts) or _default_counts(data.num_workers))
    timer = _Timer(data, require_number("seconds", options.seconds, least=0))

    speeds = []
    with progress_bar("Timing", "runs", total=len(counts) + 1) as bar:
        for workers in counts:
            speeds.append(timer.speed(workers))
            bar.update()
        phases = timer.phases()
    if options.json:
        results = {"speeds": [*map(asdict, speeds)], "stages": [*map(asdict, phases)]}
        show(*json.dumps({"cores": available_cpus()} | results, indent=2).splitlines())
    else:
        show(*_speed_lines(speeds), "", *_phase_lines(phases))


def _default_counts(configured: int) -> set[int]:
    cores = available_cpus()
    return {0, *(2**n for n in range(cores.bit_length())), cores, min(configured, cores)}


class _Timer:
    """Each run goes on where the last one stopped, so that none finds its files cached by it."""

    def __init__(self, data: BaseDataModule[Any], seconds: float) -> None:
        splits_of(data).records("train")  # Indexing is not part of any time.
        self.data, self.seconds = data, seconds
        self.state = data.state_dict()

    def speed(self, workers: int) -> _Speed:
        with closing(self._batches(workers, self.data.loader.background_prefetch)) as batches:
            started = time.perf_counter()
            next(batches)
            first_batch = time.perf_counter() - started
            # Batches that were made while waiting for the first would count as made in no time.
            options = self.data.loader
            for _ in islice(batches, 2 * workers * options.prefetch_factor):
                pass
            samples, count, seconds = self._consume(batches, max(1, workers))
        return _Speed(workers, samples / seconds, count / seconds, first_batch)

    def phases(self) -> list[_Phase]:
        with closing(self._batches(workers=0, background_prefetch=0)) as batches:
            next(batches)
            with time_by_place() as by_place:
                samples, _, seconds = self._consume(batches, 1)
        total, by_phase = sum(by_place.values()), dict[str, dict[str, float]]()
        for (phase, function), spent in sorted(by_place.items(), key=lambda item: -item[1]):
            by_phase.setdefault(phase, {})[function] = spent / total
        phases = [
            _Phase(
                name,
                share := sum(shares.values()),
                1000 * share * seconds / samples,
                {function: part for function, part in shares.items() if function},
            )
            for name, shares in by_phase.items()
        ]
        return sorted(phases, key=lambda phase: -phase.share)

    def _batches(self, workers: int, background_prefetch: int) -> Generator[Batch, None, None]:
        data = splits_of(self.data).for_ranks(Ranks(0, 1)).data
        data.num_workers = workers
        data.loader = replace(
            data.loader,
            steps_per_epoch=_ENDLESS_EPOCH,
            persistent_workers=False,
            background_prefetch=background_prefetch,
        )
        data.load_state_dict(self.state)
        try:
            yield from data.train_dataloader()
        finally:
            self.state = data.state_dict()

    def _consume(self, batches: Iterator[Batch], workers: int) -> tuple[int, int, float]:
        """Count samples, batches and seconds, in whole rounds, as workers deliver in bursts."""
        samples, count, started = 0, 0, time.perf_counter()
        while not count or time.perf_counter() - started < self.seconds:
            samples += sum(len(batch["sample_id"]) for batch in islice(batches, workers))
            count += workers
        return samples, count, time.perf_counter() - started


def _speed_lines(speeds: list[_Speed]) -> list[str]:
    rows = [("workers", "samples/s", "batches/s", "first batch")] + [
        (
            str(speed.workers),
            f"{speed.samples_per_second:,.1f}",
            f"{speed.batches_per_second:,.1f}",
            f"{speed.first_batch_seconds:.2f} s",
        )
        for speed in speeds
    ]
    enough = _NEARLY_AS_FAST * max(speed.samples_per_second for speed in speeds)
    fewest = next(speed.workers for speed in speeds if speed.samples_per_second >= enough)
    return [
        *table(rows),
        f"The fewest workers within 10% of the best: {fewest}. That is for one rank alone on "
        f"{counted(available_cpus(), 'core')}; a node's ranks share them.",
    ]


def _phase_lines(phases: list[_Phase]) -> list[str]:
    if not phases:
        return ["That was too short to tell where the time goes. Raise --seconds."]
    rows = [("stage", "share", "ms/sample")] + [
        (phase.name, f"{phase.share:.0%}", f"{phase.milliseconds_per_sample:.2f}")
        for phase in phases
    ]
    details = [""] + [
        ", ".join(
            f"{name} {share:.0%}"
            for name, share in islice(phase.functions.items(), _FUNCTIONS_NAMED)
            if share >= 0.01
        )
        for phase in phases
    ]
    lines = [f"{row}  {detail}".rstrip() for row, detail in zip(table(rows), details, strict=True)]
    return [*lines, f"The largest part is {phases[0].name}. {ADVICE[phases[0].name]}"]
