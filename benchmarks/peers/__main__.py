"""Runs the tar image job beside webdataset, litdata and NVIDIA DALI, and prints a Markdown table.

All shuffle, decode, cut the central square, resize it to 256 with an antialiased bilinear filter,
mirror half, and give float32 in -1..1 with the captions. The work differs in these ways:

- Only lit_data has aspect buckets, so they are switched off.
- webdataset and DALI shuffle through a buffer of 1,000, and litdata its chunks and within them.
- litdata reads its own format, and DALI an index. Making them is not timed.
- DALI has threads where the others have processes, and decodes only the square. It rounds the
  square's corner another way, so some of its images are cut one pixel further on.
- lit_data reads captions from a TSV, and checks each image's size, orientation and end.

Floors:     CPU ms over that of reading and decoding a photo alone.
Levels off: the mean difference from our pixels in 255ths, for the median photo / for the worst.
"""

import tempfile
from argparse import Namespace
from functools import partial
from importlib import import_module
from importlib.metadata import packages_distributions
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.job import decode_jpeg
from benchmarks.measure import Build, cpu_ms_of, endless, medians, speed_ratio, take_turns
from benchmarks.options import add_photos, add_turn_options, describe, parser_for
from benchmarks.peers import with_lit_data
from benchmarks.peers.work import Work
from benchmarks.processes import in_fork
from benchmarks.report import Table, print_heading

PEERS = {"webdataset": "webdataset", "litdata": "litdata", "dali": "wds2idx"}
"""Each peer, with a module that tells which package installed it."""

FIGURES = ("Samples/s", "lit_data's lead, times", "CPU ms", "Floors", " Levels off")
_COMPARED_PHOTOS = 50


def levels_off(build: Build, expected: dict[str, np.ndarray], most_samples: int) -> str:
    """Compare a loader's images, mirrored or not, with those that its captions stand for."""
    batches = endless(build())
    samples = (pair for b in batches for pair in zip(b["caption"], b["image"], strict=True))
    found = {}
    for caption, image in islice(samples, most_samples):
        if caption in expected:
            ways = (image.numpy(), image.numpy()[..., ::-1])
            found[caption] = min(127.5 * abs(way - expected[caption]).mean() for way in ways)
        if len(found) == len(expected):
            break
    return f"{median(found.values()):.2f} / {max(found.values()):.2f}"


def compare(work: Work, options: Namespace) -> None:
    """Measure ours and the peers in turn, and print their rows."""
    loaders = with_lit_data.loaders(work)
    for peer in options.peers:
        loaders |= import_module(f"benchmarks.peers.with_{peer}").loaders(work)
    turns, photos = take_turns(loaders, options), options.photos
    floor_ms = cpu_ms_of(lambda number: decode_jpeg(photos[number % len(photos)]), options)
    expected = in_fork(partial(with_lit_data.images, work, _COMPARED_PHOTOS))

    table, ours = Table({"Loader": 22}, FIGURES), turns[with_lit_data.NAME]
    for name, build in loaders.items():
        typical = medians(turns[name])
        table.add(
            name,
            f"{typical.rate:.1f}",
            speed_ratio(ours, turns[name]) if turns[name] is not ours else "",
            f"{typical.cpu_ms:.2f}",
            f"{typical.cpu_ms / floor_ms:.2f}",
            in_fork(partial(levels_off, build, expected, len(work.samples))),
        )
    table.add("decoding alone", "", "", f"{floor_ms:.2f}", "1.00", "")


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    parser = parser_for("benchmarks.peers", __doc__)
    add_photos(parser)
    add_turn_options(parser)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    options = parser.parse_args(arguments)
    packages = packages_distributions()
    if missing := [peer for peer in options.peers if PEERS[peer] not in packages]:
        parser.error(f"not installed: {', '.join(missing)}. Install the `benchmarks` extra.")

    torch.set_num_threads(1)
    print_heading(*(packages[PEERS[peer]][0] for peer in options.peers))
    print(describe(options))
    with tempfile.TemporaryDirectory() as name:
        work = Work.write(options.photos, Path(name), options.batch_size, options.workers)
        compare(work, options)


if __name__ == "__main__":
    main()
