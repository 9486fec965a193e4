"""Measures `reduced_jpeg` on 6-megapixel mosaics of the photos, and prints a Markdown table.

Levels off: how far its pixels are from those of a whole decode, in 255ths: the mean / the most.
"""

import tempfile
from argparse import Namespace
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from benchmarks.inputs import mosaic
from benchmarks.job import Job
from benchmarks.jobs import super_resolution, tar_captions
from benchmarks.measure import Build, medians, speed_ratio, take_turns
from benchmarks.options import add_photos, add_turn_options, describe, parser_for
from benchmarks.processes import in_fork
from benchmarks.report import Table, print_heading

JOBS = {
    "text-to-image": super_resolution.JOBS["text-to-image"],
    "tar-image": partial(tar_captions.images, count=200),
}
FIGURES = ("Whole, samples/s", "Reduced, samples/s", "       Gain, times", "Levels off")
_SIZE, _MOSAICS, _COMPARED_BATCHES = (3000, 2000), 10, 5


def write_mosaics(photos: list[Path], folder: Path) -> list[Path]:
    """Write large JPEGs with real detail. Enlarged photos would flatter the option."""
    paths = [folder / f"{number}.jpg" for number in range(_MOSAICS)]
    for number, path in enumerate(paths):
        mosaic(photos, number, _SIZE).save(path, quality=85)
    return paths


def levels_off(whole: Build, reduced: Build) -> str:
    """Compare the first batches of two loaders of images in -1..1."""
    pairs = islice(zip(whole(), reduced(), strict=True), _COMPARED_BATCHES)
    levels = torch.cat([127.5 * (a["image"] - b["image"]).abs().flatten() for a, b in pairs])
    return f"{levels.mean():.1f} / {levels.max():.0f}"


def compare(job: Job, cache: Path, options: Namespace) -> tuple[str, ...]:
    """Measure a job without the option and with it."""
    ours = partial(job.ours, batch_size=options.batch_size, num_workers=options.workers)
    whole = partial(ours, cache_dir=cache)
    reduced = partial(ours, cache_dir=cache, reduced_jpeg=True)
    turns = take_turns({"whole": whole, "reduced": reduced}, options)
    return (
        *(f"{medians(turn).rate:.1f}" for turn in turns.values()),
        speed_ratio(turns["reduced"], turns["whole"]),
        in_fork(partial(levels_off, whole, reduced)),
    )


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    parser = parser_for("benchmarks.large_photos", __doc__)
    add_photos(parser)
    add_turn_options(parser)
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    print_heading()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options.photos = write_mosaics(options.photos, folder)
        print(describe(options))
        table = Table({"Job": max(map(len, JOBS))}, FIGURES)
        for job, prepare in JOBS.items():
            table.add(job, *compare(prepare(options.photos, folder), folder / "cache", options))


if __name__ == "__main__":
    main()
