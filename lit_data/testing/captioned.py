"""A small synthetic data set for `CaptionedDataModule`, in the layouts that common tools write."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lit_data.plans.seeding import keyed_generator
from lit_data.testing.scenes import draw_scene
from lit_data.testing.videos import encode_video
from lit_data.writers import encode_image, write_tar, write_tsv

_SIZES = ((96, 100), (80, 124), (124, 80))  # Each a little off its bucket's ratio.
_ROWS_PER_SHARD = 12
_VIDEO_FRAMES = (12, 24)


@dataclass(frozen=True)
class CaptionedFiles:
    """The paths that `write_captioned_data` wrote. The first four hold the same images.

    All but `folder` have the columns `aesthetic`, from 4 to 7, and `shapes`, a count.

    Attributes:
        webdataset: Tars with Parquet sidecars as img2dataset writes them, with failed downloads.
        parquet: Parquet files with the images inside, as Hugging Face's `datasets` writes them.
        imagefolder: Images and a `metadata.jsonl`.
        folder: Images, each with a `.txt` file.
        videos: A TSV of videos that have 12 or 24 frames, at 24 a second.

    Examples:
        >>> from lit_data.testing import write_captioned_data
        >>> sorted(path.name for path in write_captioned_data("data", images=1).folder.iterdir())
        ['000000000.jpg', '000000000.txt']
    """

    webdataset: Path
    parquet: Path
    imagefolder: Path
    folder: Path
    videos: Path


class Item(NamedTuple):
    """An image or a video with its caption, its height and width, and further columns."""

    name: str
    content: bytes
    caption: str
    size: tuple[int, int]
    columns: dict[str, Any]


def write_captioned_data(
    root: str | Path, *, images: int = 36, videos: int = 12, seed: int = 0
) -> CaptionedFiles:
    """Draw shapes on sky and grass in three aspect ratios, and write them in several layouts.

    Args:
        root: The folder to write to. It is made if need be.
        images: How many images to draw.
        videos: How many videos to draw.
        seed: Decides the drawings.
    """
    root, items = Path(root).expanduser(), draw_items(images, seed)
    return CaptionedFiles(
        webdataset=write_webdataset(root / "webdataset", items),
        parquet=write_parquet(root / "parquet", items),
        imagefolder=write_imagefolder(root / "imagefolder", items),
        folder=write_folder(root / "folder", items),
        videos=write_table(root / "videos", draw_items(videos, seed, as_videos=True)),
    )


def draw_items(count: int, seed: int = 0, as_videos: bool = False) -> list[Item]:
    """Draw JPEGs, or videos in which the scene moves sideways."""
    items = []
    for number in range(count):
        size = _SIZES[1 if as_videos else number % len(_SIZES)]
        scene = draw_scene(keyed_generator(seed, "captioned", as_videos, number), size)
        if as_videos:
            frames = range(_VIDEO_FRAMES[number % len(_VIDEO_FRAMES)])
            content = encode_video(np.roll(scene.image, 2 * n, axis=1) for n in frames)
        else:
            content = encode_image(scene.image, "JPEG", quality=92)
        columns = {"aesthetic": 4 + number % 7 / 2, "shapes": len(scene.shapes)}
        name = f"{number:09}.{'mp4' if as_videos else 'jpg'}"
        items.append(Item(name, content, scene.caption(), size, columns))
    return items


def write_webdataset(
    folder: Path, items: Sequence[Item], per_shard: int = _ROWS_PER_SHARD, sidecars: bool = True
) -> Path:
    """Write shards as img2dataset does. Each sidecar also lists a download that failed."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard, start in enumerate(range(0, len(items), per_shard)):
        rows, members = [], []
        for name, content, caption, (height, width), columns in items[start : start + per_shard]:
            key = name.rpartition(".")[0]
            sizes = {"width": width, "height": height}
            sizes |= {f"original_{side}": 3 * length for side, length in sizes.items()}
            rows.append({"caption": caption, "key": key, "status": "success"} | sizes | columns)
            members += [(name, content), (f"{key}.txt", caption.encode())]
            members.append((f"{key}.json", json.dumps(rows[-1], indent=4).encode()))
        write_tar(folder / f"{shard:05}.tar", members)
        if sidecars:
            rows.append(
                {"caption": "Gone.", "key": f"{shard}-lost", "status": "failed_to_download"}
            )
            pq.write_table(pa.Table.from_pylist(rows), folder / f"{shard:05}.parquet")
            (folder / f"{shard:05}_stats.json").write_text(json.dumps({"count": len(rows)}))
    return folder


def write_parquet(
    folder: Path, items: Sequence[Item], per_group: int = _ROWS_PER_SHARD // 2
) -> Path:
    """Write files of three row groups as `datasets` does, which stores no sizes."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, start in enumerate(range(0, len(items), 3 * per_group)):
        rows = [
            {"image": {"bytes": item.content, "path": item.name}, "text": item.caption}
            | item.columns
            for item in items[start : start + 3 * per_group]
        ]
        path = folder / f"train-{number:05}.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path, per_group, use_dictionary=False)
    return folder


def write_imagefolder(folder: Path, items: Sequence[Item]) -> Path:
    """Write the files and a `metadata.jsonl`."""
    _write_files(folder, items)
    rows = ({"file_name": item.name, "text": item.caption} | item.columns for item in items)
    (folder / "metadata.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


def write_table(folder: Path, items: Sequence[Item]) -> Path:
    """Write the files, and return a TSV that lists them."""
    _write_files(folder, items)
    rows = [{"path": item.name, "caption": item.caption} | item.columns for item in items]
    return write_tsv(folder / "list.tsv", rows)


def write_folder(folder: Path, items: Sequence[Item]) -> Path:
    """Write the files, each with a caption file."""
    _write_files(folder, items)
    for item in items:
        (folder / item.name).with_suffix(".txt").write_text(f"{item.caption}\n", encoding="utf-8")
    return folder


def _write_files(folder: Path, items: Sequence[Item]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for item in items:
        (folder / item.name).parent.mkdir(parents=True, exist_ok=True)
        (folder / item.name).write_bytes(item.content)
