"""Start-up, resume and worker memory of `TextToImageDataModule` as its metadata grows."""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.jobs.super_resolution import line_for
from benchmarks.measure import measure
from lit_data import LoaderOptions, TextToImageDataModule

LINES_A_FILE = 500_000
PLACES = (0.0, 0.5, 0.99)
COLUMNS = ("lines", "index s", "warm start s", *(f"resume {p:.0%} s" for p in PLACES), "worker MB")


def write_metadata(photos: list[Path], folder: Path, count: int) -> None:
    """Repeat the photos' lines. Captions are one sentence, to spare the disk."""
    lines = cycle([line_for(photo, sentences=1) for photo in photos])
    for number, start in enumerate(range(0, count, LINES_A_FILE)):
        with (folder / f"{number:04}.jsonl").open("w") as file:
            file.writelines(islice(lines, min(LINES_A_FILE, count - start)))


def module(folder: Path, num_workers: int = 2, **options: Any) -> TextToImageDataModule:
    """Return the DataModule that is measured."""
    loader = LoaderOptions(cache_dir=folder / "cache", **options)
    return TextToImageDataModule(folder, num_workers=num_workers, loader=loader)


def seconds_to_index(folder: Path) -> float:
    """Time a setup with an empty cache."""
    started = time.perf_counter()
    module(folder).setup("fit")
    return time.perf_counter() - started


def seconds_to_first_batch(folder: Path, state: dict[str, Any] | None) -> float:
    """Time everything from the constructor to the first batch, with the index cached."""
    started = time.perf_counter()
    data = module(folder)
    data.setup("fit")
    if state:
        data.load_state_dict(state)
    batches = iter(data.train_dataloader())
    next(batches)
    return time.perf_counter() - started


def state_at(folder: Path, place: float) -> dict[str, Any]:
    """Return a checkpoint's state for some share of the first pass, by epochs of one step."""
    loader = module(folder, num_workers=0, steps_per_epoch=1).train_dataloader()
    loader.sampler.set_epoch(int(place * loader.sampler.schedule.steps_per_pass))
    list(loader)
    return loader.state_dict()


def worker_mb(folder: Path, seconds: float) -> float:
    """Return a worker's private memory after loading for a while."""
    return measure(module(folder).train_dataloader, seconds).worker_mb


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a fork of this process, which has done the imports and nothing else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser("python -m benchmarks.many_lines", description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of real JPEG photos")
    parser.add_argument("--lines", type=int, nargs="+", default=[10_000, 10_000_000])
    parser.add_argument("--rounds", type=int, default=3, help="starts to take the median of")
    parser.add_argument("--seconds", type=float, default=10, help="loading before memory is read")
    options = parser.parse_args(arguments)
    photos = sorted(options.photos.absolute().rglob("[!.]*.[jJ][pP]*[gG]"))[:2000]
    if not photos:
        parser.error(f"{options.photos} holds no JPEG files")

    torch.set_num_threads(1)
    print("".join(f"{name:>14}" for name in COLUMNS), flush=True)
    for count in options.lines:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_metadata(photos, folder, count)
            figures = [in_fresh_process(seconds_to_index, folder)]
            for state in (None, *(in_fresh_process(state_at, folder, place) for place in PLACES)):
                rounds = range(options.rounds)
                starts = (in_fresh_process(seconds_to_first_batch, folder, state) for _ in rounds)
                figures.append(median(starts))
            figures.append(in_fresh_process(worker_mb, folder, options.seconds))
        print(f"{count:>14,}" + "".join(f"{figure:>14.2f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
