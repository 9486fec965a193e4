"""Tars of three kinds on a server, and nodes that each have a cache of their own."""

import multiprocessing
import shutil
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import pytest

from lit_data import (
    CaptionedDataModule,
    LoaderOptions,
    SubjectPromptDataModule,
    TarCaptionDataModule,
)
from lit_data.testing import write_subject_data, write_tar_caption_data
from lit_data.testing.captioned import draw_items, write_webdataset
from tests.contract.training import seen

SHARDS, ROWS = 6, 4
KINDS = ["tar captions", "WebDataset", "subjects"]
FORK = multiprocessing.get_context("fork")


def on(*cases):
    """Run a test for some pairs of a kind of data and a server. A kind alone is served by HTTP."""
    pairs = [(case, "http_server") if isinstance(case, str) else case for case in cases]
    return pytest.mark.parametrize(("kind", "server"), pairs, indirect=["server"])


def write_all(folder):
    """Return a folder for each kind."""
    write = partial(write_tar_caption_data, tars=SHARDS, val_rows=1, videos=0, val_videos=0)
    write(folder / "tar captions", rows_per_tar=ROWS, image_size=192)  # Larger than its indexes.
    write(folder / "long tar captions", tars=8, rows_per_tar=12, image_size=64)
    items = draw_items(ROWS * SHARDS)
    write_webdataset(folder / "WebDataset", items, per_shard=ROWS, sidecars=False)
    write_webdataset(folder / "sidecars", items, per_shard=ROWS)
    write_subject_data(folder / "subjects", shards=SHARDS, accepted=2, rejected=1)
    return folder


def make(kind, place, names, **arguments):
    arguments = {"batch_size": 2, "image_size": 64} | arguments
    if kind.endswith("tar captions"):
        return TarCaptionDataModule(f"{place}/images.tsv", **arguments)
    tars = [f"{place}/{name}" for name in names]
    if kind == "subjects":
        return SubjectPromptDataModule(tars, subject_size=8, **arguments)
    return CaptionedDataModule(tars, **arguments)


@dataclass
class Job:
    """One kind of data, served, with a shared folder on S3 if that is the server."""

    kind: str
    folder: Path
    url: str
    storage_options: dict
    index_dir: str
    scratch: Path
    original: Path

    @classmethod
    def on(cls, server, kind, written, scratch):
        folder = shutil.copytree(written / kind, scratch / "data")
        url, shared = server.serve(folder), scratch / "shared"
        index_dir = f"{server.serve(shared)}/indexes" if server.storage_options else str(shared)
        return cls(kind, folder, url, server.storage_options, index_dir, scratch, written / kind)

    @property
    def tars(self):
        tars = sorted(self.folder.rglob("*.tar"))
        return [tar for tar in tars if "val" not in tar.name and "edit" not in tar.name][:SHARDS]

    @property
    def size(self):
        return sum(tar.stat().st_size for tar in self.tars)

    def local(self, **arguments):
        return make(self.kind, self.folder, self._names(), **arguments)

    def from_disk(self, rank=0, ranks=1, **arguments):
        """Return a pass through the data as it was written: what every node must give."""
        return _local_pass(self.kind, self.original, tuple(self._names()), rank, ranks, **arguments)

    def node(self, name, rank=0, ranks=1, options=None, **arguments):
        common = {"index_dir": self.index_dir, "storage_options": self.storage_options}
        loader = LoaderOptions(cache_dir=self.scratch / str(name), **common | (options or {}))
        data = make(self.kind, self.url, self._names(), loader=loader, **arguments)
        data.set_ranks(rank=rank, num_replicas=ranks)
        return data

    def _names(self):
        return [tar.relative_to(self.folder).as_posix() for tar in self.tars]


def a_pass(data):
    return [seen(batch) for batch in data.train_dataloader()]


@cache
def _local_pass(kind, folder, names, rank, ranks, **arguments):
    data = make(kind, folder, names, **arguments)
    data.set_ranks(rank=rank, num_replicas=ranks)
    return a_pass(data)


def in_tars(counts):
    return sum(count for name, count in counts.items() if name.endswith(".tar"))


def start_all(function, count):
    """Start a process for each of some nodes."""
    processes = [FORK.Process(target=function, args=(node,)) for node in range(count)]
    for process in processes:
        process.start()
    return processes


def exit_codes(processes):
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]
