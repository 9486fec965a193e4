"""Loads samples with one image, with two, and with a mask, and prints what the further file costs.

A sample's two images are different files of one size and type. Its mask is a PNG of that size.
There are no workers. Samples are flipped, and cropped at random unless the pixel cache is used.

CPU ms: for each sample with one image.
Others: the CPU time of such a sample over that of one image, so 2 means that the further file costs
        as much as the first. For the peers it is over ours with two images, all with central crops.
        Each is the rounds' median, least and greatest.
"""

import io
import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from benchmarks import inputs
from benchmarks.inputs import Input, data_folder
from benchmarks.measure import cpu_ratio, in_turns, measure, medians
from benchmarks.options import add_data, add_photos, add_rounds, parser_for
from benchmarks.peers import PEERS, installed
from benchmarks.report import Table, print_heading
from benchmarks.workloads.catalog import Task, Workload
from lit_data import CaptionedDataModule, Field, LoaderOptions
from lit_data.writers import encode_image, write_tar

_ENDLESS, _ROWS_A_GROUP, _SHARDS = 10**6, 100, 4


def _files_of(photos: list[Path], given: Input) -> dict[str, dict[str, bytes]]:
    """Return each sample's files by their endings."""
    samples = {}
    for item in inputs.items_of(photos, given):
        with Image.open(io.BytesIO(item.content)) as image:
            other = np.asarray(image.convert("RGB"))[::-1]
        kind = Image.registered_extensions()[f".{given.suffix}"]
        is_bright = cv2.blur(other[..., 1], (15, 15)) > 128
        samples[item.name.partition(".")[0]] = {
            given.suffix: encode_image(other[::-1], kind, quality=90),
            f"second.{given.suffix}": encode_image(other, kind, quality=90),
            "mask.png": encode_image(is_bright * np.uint8(255), "PNG"),
            "txt": item.caption.encode(),
        }
    return samples


def _as_shards(photos: list[Path], given: Input, folder: Path) -> None:
    samples = list(_files_of(photos, given).items())
    for shard in range(_SHARDS):
        own = samples[shard::_SHARDS]
        members = ((f"{key}.{end}", each) for key, files in own for end, each in files.items())
        write_tar(folder / f"{shard}.tar", members)


def _as_files(photos: list[Path], given: Input, folder: Path) -> None:
    for key, files in _files_of(photos, given).items():
        for ending, content in files.items():
            (folder / f"{key}.{ending}").write_bytes(content)


def _as_parquet(photos: list[Path], given: Input, folder: Path) -> None:
    rows = [own | {"txt": own["txt"].decode()} for own in _files_of(photos, given).values()]
    pq.write_table(pa.Table.from_pylist(rows), folder / "0.parquet", _ROWS_A_GROUP)


class Case(NamedTuple):
    """A workload, and whether later passes are timed, from the pixel cache."""

    work: Workload
    is_cached: bool = False


_PEERS = ("DALI, pairs", "webdataset, pairs")
_PHOTOS = Workload(Input("photo-pairs", 1024, _as_shards), 256, 32, _PEERS)
_SMALL = Input("small-pairs", 4096, _as_shards, size=(256, 256))
CASES = {
    "shards-256": Case(Workload(_SMALL, 256, 64, _PEERS)),
    "photos-256": Case(_PHOTOS),
    "photos-256, cached": Case(replace(_PHOTOS, peers=()), is_cached=True),
    "parquet-32": Case(
        Workload(Input("tiny-pairs", 8192, _as_parquet, "png", (32, 32)), 32, 256, ())
    ),
    "files-1024": Case(
        Workload(Input("large-pairs", 32, _as_files, size=(2040, 1356)), 1024, 4, ())
    ),
}


def compare(case: Case, task: Task, options: Namespace) -> tuple[str, ...]:
    """Measure a case, and return its figures."""
    work, second = case.work, {"second": f"second.{case.work.input.suffix}"}
    loader = LoaderOptions(
        cache_dir=task.scratch, pixel_cache=case.is_cached, steps_per_epoch=_ENDLESS, srgb=False
    )

    def ours(fields: dict[str, Any], crop: Any = "random") -> Callable[[], Any]:
        data = CaptionedDataModule(
            task.data if work.input.write is not _as_files else f"{task.data}/??????.jpg",
            fields=fields,
            image_size=work.side,
            buckets=False,
            crop="center" if case.is_cached else crop,
            flip=True,
            batch_size=work.batch_size,
            loader=loader,
        )
        for _ in zip(
            range(work.input.count // work.batch_size), data.train_dataloader(), strict=False
        ):
            pass  # Fills the caches.
        return data.train_dataloader

    loaders = {
        "one": ours({}),
        "two": ours(second),
        "mask": ours({"mask": Field("mask.png", "mask")}),
    }
    peers = list(installed(work.peers))
    loaders |= {"central": ours(second, "center")} if peers else {}
    loaders |= {name: partial(PEERS[name], task) for name in peers}
    turns = {name: partial(measure, own, 0, options.seconds) for name, own in loaders.items()}
    found = in_turns(turns, options.rounds)
    return (
        f"{medians(found['one']).cpu_ms:.3f}",
        *(cpu_ratio(found["one"], found[name]) for name in ("two", "mask")),
        *(cpu_ratio(found["central"], found[name]) if name in peers else "" for name in _PEERS),
    )


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    parser = parser_for("benchmarks.fields", __doc__)
    add_photos(parser)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    add_rounds(parser)
    add_data(parser)
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    print_heading("opencv-python-headless", "pyarrow")
    figures = (name.rjust(19) for name in ("Two images", "With a mask", *_PEERS))
    table = Table({"Case": max(map(len, CASES))}, ("CPU ms", *figures))
    with data_folder(options.data) as folder:
        for name in options.cases:
            case = CASES[name]
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                task = Task(
                    case.work, case.work.input.made_in(folder, options.photos), Path(scratch)
                )
                table.add(name, *compare(case, task, options))


if __name__ == "__main__":
    main()
