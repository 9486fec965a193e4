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
from lit_data.testing.scenes import COLORS, draw_scene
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


@dataclass(frozen=True)
class EditFiles:
    """The paths that `write_edit_data` wrote. All hold the same edits.

    An edit has a `target`, the `source` that it was made of, a `mask` of what has changed, the
    `ids` of the target's shapes and an instruction.

    Attributes:
        folder: The targets, each with a `.txt` file. Beside it lie the folders `source`, `mask`
            and `ids`.
        webdataset: Tars with the members `target.jpg`, `source.jpg`, `mask.png`, `ids.png` and
            `txt`.
        parquet: A Parquet file with those images inside, and a `caption`.

    Examples:
        >>> from lit_data.testing import write_edit_data
        >>> sorted(path.name for path in write_edit_data("data").folder.parent.iterdir())
        ['ids', 'mask', 'source', 'target']
    """

    folder: Path
    webdataset: Path
    parquet: Path


def write_edit_data(root: str | Path, *, images: int = 36, seed: int = 0) -> EditFiles:
    """Draw shapes in three aspect ratios, recolour one in each, and write that in three layouts.

    Args:
        root: The folder to write to. It is made if need be.
        images: How many edits to draw.
        seed: Decides the drawings.

    Examples:
        >>> from lit_data.testing import write_edit_data
        >>> (write_edit_data("data").folder / "000000000.txt").read_text()[:8]
        'Make the'
    """
    root = Path(root).expanduser()
    files = EditFiles(root / "folders/target", root / "webdataset", root / "edits.parquet")
    edits = {f"{number:09}": _draw_edit(number, seed) for number in range(images)}
    files.webdataset.mkdir(parents=True, exist_ok=True)
    for shard, start in enumerate(range(0, images, _ROWS_PER_SHARD)):
        keys = list(edits)[start : start + _ROWS_PER_SHARD]
        members = [(f"{key}.{end}", each) for key in keys for end, each in edits[key].items()]
        write_tar(files.webdataset / f"{shard:05}.tar", members)
    rows: list[dict[str, Any]] = []
    for key, edit in edits.items():
        rows.append({"caption": edit["txt"].decode()})
        for name, _, extension in (ending.rpartition(".") for ending in edit):
            path = files.folder.with_name(name or "target") / f"{key}.{extension}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content := edit[f"{name}.{extension}".lstrip(".")])
            rows[-1] |= {name: {"bytes": content, "path": path.name}} if name else {}
    pq.write_table(pa.Table.from_pylist(rows), files.parquet, _ROWS_PER_SHARD)
    return files


def _draw_edit(number: int, seed: int) -> dict[str, bytes]:
    """Return an edit's files by their endings."""
    height, width = _SIZES[number % len(_SIZES)]
    scene = draw_scene(keyed_generator(seed, "edit", number), (2 * height, 2 * width))
    shape, is_changed, target = scene.shapes[0], scene.instances == 1, scene.image.copy()
    color = min(COLORS.keys() - {each.color for each in scene.shapes})
    target[is_changed] = COLORS[color]
    return {
        "target.jpg": encode_image(target, "JPEG", quality=92),
        "source.jpg": encode_image(scene.image, "JPEG", quality=92),
        "mask.png": encode_image(is_changed * np.uint8(255), "PNG"),
        "ids.png": encode_image(scene.instances, "PNG"),
        "txt": f"Make the large {shape.color} {shape.kind} {color}.".encode(),
    }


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
