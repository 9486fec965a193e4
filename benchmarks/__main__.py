"""Runs jobs our ways and the plain way in turn, and prints a Markdown table.

All figures are of the host alone. `benchmarks.device` times what is left to the device.

Ratio:          samples a second over the first row's: the rounds' median, least and greatest.
CPU ms:         of the workers and the consumer together, for each sample.
Floor ms:       the same for reading and decoding a sample's files, and nothing else.
Pillow decodes: CPU ms, in decodes of one of the photos with Pillow. It depends less on the machine.
Worker MB:      a worker's private memory, and the shared memory that it holds for batches.
Start s:        to the first batch, after imports. Ours opens its index, which the first turn
                builds; the plain dataset is built beforehand. Another commit's counts its import.
"""

import pkgutil
import tempfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from PIL import Image

import benchmarks.jobs
from benchmarks.job import Job
from benchmarks.measure import cpu_ms_of, medians, speed_ratio, take_turns
from benchmarks.options import add_against, add_photos, add_turn_options, describe, parser_for
from benchmarks.processes import in_fork
from benchmarks.report import Table, print_heading
from benchmarks.versions import in_version, unpack
from lit_data.cli.bench.timer import WAYS

Prepare = Callable[[list[Path], Path], Job]
FIGURES = (
    "Samples/s",
    "Ratio to the first row",
    "CPU ms",
    "Floor ms",
    "Pillow decodes",
    "Worker MB",
    "Start s",
)


def all_jobs() -> dict[str, Prepare]:
    """Collect every family's jobs."""
    modules = pkgutil.iter_modules(benchmarks.jobs.__path__, "benchmarks.jobs.")
    return {name: job for found in modules for name, job in import_module(found.name).JOBS.items()}


def compare(prepare: Prepare, folder: Path, options: Namespace) -> list[tuple[str, ...]]:
    """Measure one job, and return a row for each loader."""
    job, photos, cache = prepare(options.photos, folder), options.photos, folder / "cache"
    common = {"batch_size": options.batch_size, "num_workers": options.workers}
    first, loaders = options.against or "plain", {"plain": partial(job.plain, **common)}
    if options.against:
        theirs = partial(job.ours, **common, cache_dir=folder / "their-cache")
        loaders = {first: partial(in_version, unpack(first, folder / "package"), theirs)}
    for way in options.ways:
        loaders[way] = partial(job.ours, **common, cache_dir=cache, **WAYS[way])
    if options.cached:
        loaders["cached"] = partial(job.ours, **common, cache_dir=cache, pixel_cache=True)
        in_fork(lambda: sum(1 for _ in range(2) for _ in loaders["cached"]()))
    turns = take_turns(loaders, options)
    floor_ms = cpu_ms_of(job.decode, options)
    pillow_ms = cpu_ms_of(lambda n: Image.open(photos[n % len(photos)]).convert("RGB"), options)

    def row(kind: str) -> tuple[str, ...]:
        typical = medians(turns[kind])
        return (
            kind,
            f"{typical.rate:.1f}",
            speed_ratio(turns[kind], turns[first]) if kind != first else "",
            f"{typical.cpu_ms:.1f}",
            f"{floor_ms:.1f}",
            f"{typical.cpu_ms / pillow_ms:.1f}",
            f"{typical.worker_mb:.0f}",
            f"{typical.start_s:.2f}",
        )

    return [row(kind) for kind in loaders]


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    jobs = all_jobs()
    parser = parser_for("benchmarks", __doc__)
    add_photos(parser)
    add_turn_options(parser)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    add_against(parser, "take turns with this commit's float32 loader, in place of the plain one")
    parser.add_argument("--cached", action="store_true", help="add float32 from a full pixel cache")
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    print_heading("opencv-python-headless", "av")
    print(describe(options))
    table = Table({"Job": max(map(len, options.jobs)), "Loader": max(map(len, WAYS))}, FIGURES)
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            for row in in_fork(partial(compare, jobs[name], Path(folder), options)):
                table.add(name, *row)


if __name__ == "__main__":
    main()
