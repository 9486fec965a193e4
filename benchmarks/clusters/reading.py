"""Samples a second of one worker, and the bytes that nodes with caches of their own fetch."""

import json
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.clusters.server import Server, serving
from benchmarks.measure import measure
from benchmarks.processes import in_fork, in_forks
from benchmarks.report import Table
from benchmarks.sources import items_of
from benchmarks.versions import loader_options
from lit_data import (
    BaseDataModule,
    CaptionedDataModule,
    LoaderOptions,
    TarCaptionDataModule,
    TextToImageDataModule,
)
from lit_data.testing.captioned import Item, write_imagefolder, write_webdataset
from lit_data.writers import write_tsv

TARS, NODES = 16, (1, 3, 8)
IN_TARS = ("Tar captions", "WebDataset")

Make = Callable[..., BaseDataModule]


def report(options: Namespace) -> None:
    """Print both tables."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        folder, items = Path(scratch), items_of(options.photos, options.rows)
        size = _write(folder, items)
        with serving(folder, options.latency) as server:
            tars = -(-len(items) // _per_tar(items))
            makers, on_disk = _makers(server.url, tars), _makers(str(folder), tars)
            for make in makers.values():
                in_fork(partial(_index, make, folder))

            sizes = options.batch_sizes
            table = Table({"Source": 12}, [*(f"Batch {size}" for size in sizes), "From disk"])
            for name, make in makers.items():
                cases = [*((make, size) for size in sizes), (on_disk[name], sizes[0])]
                rates = (_rate(*case, folder, options) for case in cases)
                table.add(name, *(f"{rate:.0f}" for rate in rates))

            table = Table({"Source": 12}, [f"{n} node{'s' * (n > 1)}" for n in NODES])
            for name in IN_TARS:
                sent = (_bytes_of_a_pass(makers[name], folder, server, nodes) for nodes in NODES)
                table.add(name, *(f"{each / size:.3f}" for each in sent))


def _per_tar(items: list[Item]) -> int:
    return -(-len(items) // TARS)


def _write(folder: Path, items: list[Item]) -> int:
    """Write all layouts, and return the size of the tars."""
    tars = write_webdataset(folder / "tars", items, _per_tar(items), sidecars=False)
    rows = [
        {"tar": f"{number // _per_tar(items):05}.tar", "file": item.name, "caption": item.caption}
        | {"height": item.size[0], "width": item.size[1]}
        for number, item in enumerate(items)
    ]
    write_tsv(tars / "rows.tsv", rows)
    write_imagefolder(folder / "loose", items)
    lines = (
        {"image_path": item.name, "h_div_w": item.size[0] / item.size[1], "text": item.caption}
        for item in items
    )
    (folder / "loose/lines.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return sum(tar.stat().st_size for tar in tars.glob("*.tar"))


def _makers(url: str, tars: int) -> dict[str, Make]:
    return {
        "Tar captions": partial(TarCaptionDataModule, f"{url}/tars/rows.tsv"),
        "WebDataset": partial(CaptionedDataModule, f"{url}/tars/{{00000..{tars - 1:05}}}.tar"),
        "Loose files": partial(CaptionedDataModule, f"{url}/loose/metadata.jsonl"),
        "JSONL": partial(TextToImageDataModule, f"{url}/loose/lines.jsonl", resolution="0.06M"),
    }


def _cold_node(folder: Path, **options: Any) -> LoaderOptions:
    cache = tempfile.mkdtemp(dir=folder)
    return loader_options(cache_dir=cache, index_dir=folder / "indexes", srgb=False, **options)


def _index(make: Make, folder: Path) -> None:
    make(loader=_cold_node(folder)).setup("fit")


def _rate(make: Make, batch_size: int, folder: Path, options: Namespace) -> float:
    def build() -> Any:
        loader = _cold_node(folder, fetch="ranges")
        return make(batch_size=batch_size, num_workers=1, loader=loader).train_dataloader()

    turn = partial(measure, build, 1, options.seconds)
    return median(in_fork(turn).rate for _ in range(options.rounds))


def _bytes_of_a_pass(make: Make, folder: Path, server: Server, nodes: int) -> int:
    def take_a_pass(rank: int) -> int:
        data = make(batch_size=4, loader=_cold_node(folder))
        data.set_ranks(rank=rank, num_replicas=nodes)
        return sum(1 for _ in data.train_dataloader())

    before = server.sent.value
    in_forks([partial(take_a_pass, rank) for rank in range(nodes)])
    return server.sent.value - before
