"""Making JSONL metadata for a folder of captioned images. The images stay where they are."""

import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import msgspec

from lit_data.cli.convert.captioned_folder import CaptionedFolder
from lit_data.families.super_resolution.buckets import buckets_of, nearest
from lit_data.storage.files import is_remote


def write_metadata(source: CaptionedFolder, folder: Path) -> None:
    """Write a file for each bucket, named `<height / width>_<count>.jsonl` as Infinity's are."""
    buckets = buckets_of("0.25M")  # Every resolution has the same ratios.
    prefix = _prefix_of_paths(source.root, folder)
    files: dict[float, IO[bytes]] = {}
    counts: Counter[float] = Counter()
    with ExitStack() as stack:
        for name, _, (height, width), caption in source.read("images"):
            ratio = buckets[nearest(buckets, [height / width])[0]].ratio
            if ratio not in files:
                files[ratio] = stack.enter_context((folder / f"{ratio}.partial").open("wb"))
            line = {
                "image_path": prefix + name,
                "h_div_w": height / width,
                "long_caption": caption,
                "long_caption_type": "user_prompt",
                "text": "",
            }
            files[ratio].write(msgspec.json.encode(line) + b"\n")
            counts[ratio] += 1
    for ratio, count in counts.items():
        (folder / f"{ratio}.partial").rename(folder / f"{ratio:.3f}_{count:09}.jsonl")


def _prefix_of_paths(images: str, metadata: Path) -> str:
    """Start paths at the nearest folder that holds both, so that the two can move together."""
    if is_remote(images):
        return f"{images}/"
    real = Path(images).resolve()
    shared = Path(os.path.commonpath([real, metadata]))
    if shared == real:
        return ""
    return f"{real if shared == shared.parent else real.relative_to(shared)}/"
