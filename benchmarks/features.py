"""Trains from stored 4 x 32 x 32 latents in place of images, and opens stores of growing size.

Ratio:      samples a second over those from the images: the rounds' median, least and greatest.
Cold s:     a setup without images and with an empty cache, as on a new node.
Warm s:     the same once more.
Joined s:   the first and the second setup with images, whose own index is cached.
Worker MB:  a worker's own memory, while it reads the store alone.

The growing stores are of tars with sidecars. They have 4 x 4 x 4 latents, to spare the disk, and
only the rate depends on that.
"""

import logging
import tempfile
import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn import functional

from benchmarks.measure import measure, medians, speed_ratio, take_turns
from benchmarks.options import add_photos, add_turn_options, describe, parser_for
from benchmarks.processes import in_fork
from benchmarks.report import Table, print_heading
from benchmarks.sources import ROWS, ROWS_A_TAR, items_of
from benchmarks.versions import loader_options
from lit_data import CaptionedDataModule
from lit_data.testing.captioned import write_webdataset
from lit_data.writers import encode_image, write_tar

Module = Callable[..., CaptionedDataModule]

_IN_A_SHARD = 10_000


class Pooling(LightningModule):
    """Stands in for a VAE: four channels of bf16, at an eighth of the image's side."""

    def predict_step(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Return the latents."""
        return {"latents": functional.avg_pool2d(batch["image"][:, [0, 1, 2, 0]], 8).bfloat16()}


def write_store(
    data: CaptionedDataModule, folder: Path, model: LightningModule | None = None
) -> None:
    """Sweep the training data into a folder, by default through `Pooling`."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's use of torch.
    writer = import_module("lit_data").FeatureWriter(folder)  # A fork may have switched versions.
    quiet = {"logger": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", callbacks=[writer], **quiet)
    trainer.predict(model or Pooling(), data.sweep("train"), return_predictions=False)


def compare(folder: Path, options: Namespace) -> list[tuple[str, ...]]:
    """Return a row for the images, for their latents, and for both."""
    shards = write_webdataset(folder / "tars", items_of(options.photos, ROWS), ROWS_A_TAR)
    module = partial(_module, shards, folder, options, buckets=False)
    store = folder / "features"
    in_fork(lambda: write_store(module(), store))
    turns = take_turns(
        {
            "images": lambda: module().train_dataloader(),
            "latents": lambda: module(features=store, load_images=False).train_dataloader(),
            "both": lambda: module(features=store).train_dataloader(),
        },
        options,
    )
    typical = {name: medians(own) for name, own in turns.items()}
    return [
        (name, f"{own.rate:.0f}", speed_ratio(turns[name], turns["images"]), f"{own.cpu_ms:.2f}")
        for name, own in typical.items()
    ]


def grow(folder: Path, count: int, options: Namespace) -> tuple[str, ...]:
    """Return the row of a store of so many samples, which are captions of one small image."""
    shards = in_fork(lambda: _write_shards(folder / "shards", count))
    module, store = partial(_module, shards, folder, options, image_size=32), folder / "features"
    in_fork(lambda: write_store(module(), store))
    alone = partial(module, features=store, load_images=False)
    caches = [f"cache {number}" for number in range(options.rounds)]
    cold, warm = ([_setup_seconds(partial(alone, cache=c)) for c in caches] for _ in range(2))
    _setup_seconds(partial(module, cache=caches[0]))
    joined = [_setup_seconds(partial(module, features=store, cache=caches[0])) for _ in range(2)]
    turn = in_fork(lambda: measure(alone().train_dataloader, options.workers, options.seconds))
    seconds = f"{median(cold):.2f}", f"{median(warm):.2f}", "{:.2f}, {:.2f}".format(*joined)
    return f"{count:,}", *seconds, f"{turn.rate:.0f}", f"{turn.worker_mb:.0f}"


def _write_shards(folder: Path, count: int) -> Path:
    folder.mkdir()
    image = encode_image(np.zeros((32, 32, 3), np.uint8), "JPEG")
    for start in range(0, count, _IN_A_SHARD):
        keys = [f"{n:09}" for n in range(start, min(count, start + _IN_A_SHARD))]
        write_tar(folder / f"{start:09}.tar", [(f"{key}.jpg", image) for key in keys])
        rows = [
            {"key": k, "caption": f"A photo, number {k}.", "width": 32, "height": 32} for k in keys
        ]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{start:09}.parquet")
    return folder


def _module(
    data: Path, folder: Path, options: Namespace, cache: str = "cache", **more: Any
) -> CaptionedDataModule:
    common = {"batch_size": options.batch_size, "num_workers": options.workers}
    # The batch size is the sweep's. Converting colours would slow the images, to the latents' gain.
    loader = loader_options(cache_dir=folder / cache, eval_batch_size=256, srgb=False)
    return CaptionedDataModule(data, loader=loader, **common | more)


def _setup_seconds(module: Module) -> float:
    def timed() -> float:
        started = time.perf_counter()
        module().setup("fit")
        return time.perf_counter() - started

    return in_fork(timed)


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    parser = parser_for("benchmarks.features", __doc__)
    add_photos(parser)
    add_turn_options(parser)
    parser.add_argument(
        "--samples", type=int, nargs="*", default=[10**4, 10**6], help="the growing stores' sizes"
    )
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    print_heading("safetensors")
    print(describe(options))
    table = Table({"Batches of": 10}, ("Samples/s", "Ratio to images      ", "CPU ms"))
    with tempfile.TemporaryDirectory() as folder:
        for row in compare(Path(folder), options):
            table.add(*row)
    table = Table({"Samples": 10}, ("Cold s", "Warm s", "   Joined s", "Samples/s", "Worker MB"))
    for count in options.samples:
        with tempfile.TemporaryDirectory() as folder:
            table.add(*grow(Path(folder), count, options))


if __name__ == "__main__":
    main()
