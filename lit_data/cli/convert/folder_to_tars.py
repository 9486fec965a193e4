"""Packing a folder of captioned images and videos into tars, with their TSVs and manifests."""

import csv
import io
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import get_args

from lit_data.cli.convert.captioned_folder import Captioned, CaptionedFolder, Kind

_FULL_TAR_BYTES = 2**30  # So that a window of video shards fits into the default cache.
_SHARD_COLUMNS = ("tar", "file", "width", "height", "caption")
_MANIFEST_COLUMNS = ("tsv", "bucket", "caption", "weight")


def write_tars(source: CaptionedFolder, folder: Path, shard_size: int) -> None:
    """Write `images.tsv` and `videos.tsv`, each only if there are such files, and `shards/`."""
    (folder / "shards").mkdir()
    manifests: dict[str, list[tuple[object, ...]]] = {}
    for kind in get_args(Kind):
        samples = source.read(kind)
        for number, first in enumerate(samples):
            stem = f"shards/{kind}-{number:05}"
            rows = _pack(chain([first], samples), folder, f"{stem}.tar", shard_size)
            _write_table(folder / f"{stem}.tsv", _SHARD_COLUMNS, rows)
            manifests.setdefault(kind, []).append((f"{stem}.tsv", "", "caption", 1))
    for kind, entries in manifests.items():  # Last, so that a killed run leaves none.
        _write_table(folder / f"{kind}.tsv", _MANIFEST_COLUMNS, entries)


def _pack(
    samples: Iterable[Captioned], folder: Path, name: str, shard_size: int
) -> Iterator[tuple[object, ...]]:
    """Copy files into one tar until it is full, and yield their rows."""
    with tarfile.open(folder / name, "w") as tar:
        for count, sample in enumerate(samples, start=1):
            header = tarfile.TarInfo(sample.name)
            header.size = len(sample.content)
            tar.addfile(header, io.BytesIO(sample.content))
            yield name, sample.name, *reversed(sample.size), sample.caption
            if count == shard_size or tar.offset >= _FULL_TAR_BYTES:
                return


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = [header, *rows]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows(table)
