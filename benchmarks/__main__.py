"""Runs jobs our way and the plain way in turn, and prints the median ratios."""

import argparse
import gc
import pkgutil
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median

import torch

import benchmarks.jobs
from benchmarks.job import Job
from benchmarks.measure import Measurement, floor_ms, measure, plain_loader
from lit_data import LoaderOptions

COLUMNS = (
    "job",
    "loader",
    "samples/s",
    "ratio",
    "target",
    "CPU ms",
    "floor ms",
    "worker MB",
    "start s",
)


def all_jobs() -> dict[str, Callable[[list[Path], Path], Job]]:
    """Collect every family's jobs."""
    modules = pkgutil.iter_modules(benchmarks.jobs.__path__, "benchmarks.jobs.")
    return {name: job for found in modules for name, job in import_module(found.name).JOBS.items()}


def compare(name: str, job: Job, cache: Path, options: argparse.Namespace) -> None:
    """Measure one job and print its rows."""
    common = {"batch_size": options.batch_size, "num_workers": options.workers}
    loaders = {
        "plain": partial(plain_loader, job, **common),
        "float32": partial(job.ours, **common, loader=LoaderOptions(cache_dir=cache)),
        "uint8": partial(job.ours, **common, loader=LoaderOptions(cache_dir=cache, uint8=True)),
    }
    runs: dict[str, list[Measurement]] = {kind: [] for kind in loaders}
    for _ in range(options.rounds):
        for kind, build in loaders.items():
            runs[kind].append(measure(build, options.seconds))
            gc.collect()  # Ends the workers before the next loader starts.

    floor = floor_ms(job, min(options.seconds, 1))
    for kind, results in runs.items():
        ratio = median(a.rate / b.rate for a, b in zip(results, runs["plain"], strict=True))
        _print_row(
            name,
            kind,
            f"{median(result.rate for result in results):.1f}",
            f"{ratio:.2f}",
            f"{job.target:g}" if kind == "float32" else "",
            f"{median(result.cpu_ms for result in results):.1f}",
            f"{floor:.1f}",
            f"{median(result.worker_mb for result in results):.0f}",
            f"{median(result.start_s for result in results):.2f}",
        )


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    jobs = all_jobs()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of real JPEG photos")
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5, help="turns that each loader takes")
    parser.add_argument("--seconds", type=float, default=4, help="the length of a turn")
    options = parser.parse_args(arguments)
    found = options.photos.absolute().rglob("[!.]*")
    photos = sorted(path for path in found if path.suffix.lower() in (".jpg", ".jpeg"))[:2000]
    if not photos:
        parser.error(f"{options.photos} holds no JPEG files")

    torch.set_num_threads(1)
    _print_row(*COLUMNS)
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, jobs[name](photos, Path(folder)), Path(folder) / "cache", options)


def _print_row(job: str, loader: str, *figures: str) -> None:
    print(f"{job:<18}{loader:<8}" + "".join(f"{figure:>11}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
