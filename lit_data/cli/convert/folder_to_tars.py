"""Packing a folder of captioned images and videos into tars, with their TSVs and manifests."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, get_args

from lit_data.cli.convert.captioned_folder import Captioned, CaptionedFolder
from lit_data.readers.media import MediaKind
from lit_data.writers import write_tar, write_tsv

_FULL_TAR_BYTES = 2**30  # So that a window of video shards fits into the default cache.


def write_tars(source: CaptionedFolder, folder: Path, shard_size: int) -> None:
    """Write `images.tsv` and `videos.tsv`, each only if there are such files, and `shards/`."""
    (folder / "shards").mkdir()
    manifests: dict[str, list[dict[str, Any]]] = {}
    for kind in get_args(MediaKind):
        samples = source.read(kind)
        for number, first in enumerate(samples):
            stem = f"shards/{kind}-{number:05}"
            _write_shard(chain([first], samples), folder, stem, shard_size)
            entry = {"tsv": f"{stem}.tsv", "bucket": "", "caption": "caption", "weight": 1}
            manifests.setdefault(kind, []).append(entry)
    for kind, entries in manifests.items():  # Last, so that a killed run leaves none.
        write_tsv(folder / f"{kind}.tsv", entries)


def _write_shard(samples: Iterable[Captioned], folder: Path, stem: str, shard_size: int) -> None:
    """Copy files into one tar until it is full, and list them in its TSV."""
    rows: list[dict[str, Any]] = []

    def members() -> Iterator[tuple[str, bytes]]:
        room = _FULL_TAR_BYTES
        for name, content, (height, width), caption in samples:
            yield name, content
            size = {"width": width, "height": height}
            rows.append({"tar": f"{stem}.tar", "file": name, **size, "caption": caption})
            if (room := room - len(content)) <= 0 or len(rows) == shard_size:
                return

    write_tar(folder / f"{stem}.tar", members())
    write_tsv(folder / f"{stem}.tsv", rows)
