"""Writing shards in the format that this family reads."""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from PIL import Image

from lit_data.arrays import Array
from lit_data.families.subject.annotations import FORMAT_VERSION
from lit_data.readers.images.decode import JPEG_START
from lit_data.storage.files import publish
from lit_data.writers import encode_image, write_tar

Members = dict[str, bytes]
"""A sample's files by extension."""

# Only for people who look at the file: black, then colours that differ from their neighbours'.
_PALETTE = bytes(number * step % 256 for number in range(256) for step in (167, 89, 53))
_PREDICTOR = {317: 2}  # TIFF stores differences of neighbours, which compress as well as a PNG.


def key_of(image_id: int | str) -> str:
    """Spell an id without dots and slashes, which tar readers take for extensions and folders."""
    if isinstance(image_id, int):
        return f"{image_id:012}"
    return quote(image_id, safe="", errors="surrogatepass").replace(".", "%2E") or "%"


def image_member(data: bytes | None, pixels: Array) -> Members:
    """Keep a JPEG as it is. `png` is the id map's name, so others become lossless TIFF.

    `data` is the file, or None if reading it would not give these pixels.
    """
    if data and data.startswith(JPEG_START):
        return {"jpg": data}
    tiff = encode_image(pixels, "TIFF", compression="tiff_adobe_deflate", tiffinfo=_PREDICTOR)
    return {"tiff": tiff}


def annotation_members(ids: Array, content: Mapping[str, Any], caption: str) -> Members:
    """Return a sample's `png`, `json` and `txt`. Ids above 255 make the PNG 16-bit grey."""
    image = Image.fromarray(ids.astype(np.uint8 if ids.max() <= 255 else np.uint16))
    if image.mode == "L":
        image.putpalette(_PALETTE)
    versioned = json.dumps({"lit_data_format": FORMAT_VERSION, **content})
    return {
        "png": encode_image(image, "PNG"),
        "json": versioned.encode(),
        "txt": caption.encode(errors="replace"),
    }


def write_shards(
    samples: Iterable[tuple[str, Members]], folder: Path, name: str, shard_size: int
) -> list[Path]:
    """Write keyed samples to `{name}-00000.tar` and so on. The same samples give the same bytes.

    The shards get their names only once all are whole, so a failure leaves no partial data set.
    """
    folder.mkdir(parents=True, exist_ok=True)
    remaining, shards = iter(samples), list[Path]()
    with ExitStack() as outputs:
        for first in remaining:
            shards.append(folder / f"{name}-{len(shards):05}.tar")
            keyed = chain([first], islice(remaining, shard_size - 1))
            files = ((f"{key}.{kind}", own[kind]) for key, own in keyed for kind in sorted(own))
            write_tar(outputs.enter_context(publish(shards[-1])), files)
    return shards
