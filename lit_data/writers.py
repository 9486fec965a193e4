"""Writing images, tars and TSVs, for the converters and the synthetic data sets."""

import csv
import io
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from lit_data.arrays import Array


def encode_image(image: Array | Image.Image, kind: str, **options: Any) -> bytes:
    """Return the content of an image file. `kind` and `options` are those of Pillow's `save`."""
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, kind, **options
    )
    return file.getvalue()


def write_tar(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    """Write named files as they come. The same ones always give the same bytes."""
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))


def write_tsv(path: Path, rows: Sequence[Mapping[str, Any]]) -> Path:
    """Write rows that have the same keys as a TSV with a header."""
    with path.open("w", encoding="utf-8", newline="") as file:
        names = list(rows[0]) if rows else ["tar", "file", "caption"]
        table = csv.DictWriter(file, names, delimiter="\t", lineterminator="\n")
        table.writeheader()
        table.writerows(rows)
    return path
