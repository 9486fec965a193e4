"""Runs the tar image job beside `CaptionedDataModule` on the same photos in other layouts.

Ratio:  samples a second over the tar image job's: the rounds' median, least and greatest.
CPU ms: of the workers and the consumer together, for each sample.

Parquet runs twice: with a cache that keeps its row groups, and with one that holds under half of
them, so that each is decoded again in every pass. Colours stay as stored, as in the tar image job,
except in the last row, which converts colour profiles as `CaptionedDataModule` does by default.
"""

import tempfile
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from benchmarks.job import repeated
from benchmarks.jobs import tar_captions
from benchmarks.measure import medians, speed_ratio, take_turns
from benchmarks.options import add_photos, add_turn_options, describe, parser_for
from benchmarks.report import Table, print_heading
from benchmarks.versions import loader_options
from lit_data import CaptionedDataModule, LoaderOptions
from lit_data.testing.captioned import Item, write_imagefolder, write_parquet, write_webdataset

ROWS, ROWS_A_TAR, ROWS_A_GROUP = 1600, 400, 100


def compare(folder: Path, options: Namespace) -> list[tuple[str, ...]]:
    """Write the layouts, and return a row for each loader."""
    common = {"batch_size": options.batch_size, "num_workers": options.workers}
    loader = loader_options(cache_dir=folder / "cache", srgb=False)
    items = items_of(options.photos, ROWS)

    def captioned(data: Path, loader: LoaderOptions = loader, **more: Any) -> Any:
        module = partial(CaptionedDataModule, data, flip=True, loader=loader, **common, **more)
        return lambda: module().train_dataloader()

    tars = write_webdataset(folder / "tars", items, ROWS_A_TAR)
    parquet = write_parquet(folder / "parquet", items, ROWS_A_GROUP)
    room = 7 * ROWS_A_GROUP * sum(len(item.content) for item in items) // len(items)
    small_cache = replace(loader, cache_dir=folder / "small", cache_size=room)
    loaders = {
        "tar image": partial(
            tar_captions.images(options.photos, folder).ours, cache_dir=loader.cache_dir, **common
        ),
        "WebDataset": captioned(tars),
        "Parquet": captioned(parquet),
        "Parquet, small cache": captioned(parquet, small_cache, shard_window=3),
        "imagefolder": captioned(write_imagefolder(folder / "images", items)),
        "WebDataset, to sRGB": captioned(tars, replace(loader, srgb=None)),
    }
    turns = take_turns(loaders, options)
    return [
        (
            name,
            f"{medians(own).rate:.0f}",
            speed_ratio(own, turns["tar image"]),
            f"{medians(own).cpu_ms:.2f}",
        )
        for name, own in turns.items()
    ]


def items_of(photos: list[Path], count: int) -> list[Item]:
    """Return at least so many numbered rows, which repeat some photos."""
    known = {photo: _item_of(photo) for photo in photos}
    numbered = enumerate(repeated(photos, count))
    return [known[photo]._replace(name=f"{number:09}.jpg") for number, photo in numbered]


def _item_of(photo: Path) -> Item:
    with Image.open(photo) as image:
        return Item(photo.name, photo.read_bytes(), "A photo.", (image.height, image.width), {})


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    parser = parser_for("benchmarks.sources", __doc__)
    add_photos(parser)
    add_turn_options(parser)
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    print_heading("pyarrow")
    print(describe(options))
    table = Table({"Source": 20}, ("Samples/s", "Ratio to tar image", "CPU ms"))
    with tempfile.TemporaryDirectory() as folder:
        for row in compare(Path(folder), options):
            table.add(*row)


if __name__ == "__main__":
    main()
