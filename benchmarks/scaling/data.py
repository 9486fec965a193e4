"""Data sets of any size in each family's format, made of a few synthetic images.

The images are tiny, so that decoding does not hide the cost of finding a record.
"""

import json
import os
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg
from webdataset import TarWriter

from benchmarks.processes import in_fork
from lit_data import (
    BaseDataModule,
    CaptionedDataModule,
    QuadrupedDataModule,
    RegionDistillDataModule,
    SubjectPromptDataModule,
    SuperResolutionDataModule,
    TarCaptionDataModule,
)
from lit_data.arrays import Array, Size
from lit_data.testing import write_quadruped_data, write_subject_data
from lit_data.testing.scenes import draw_scene
from lit_data.testing.videos import encode_video
from lit_data.writers import write_tar

SIDE = 64
SIZES = ((80, 80), (64, 96), (96, 64), (64, 112), (112, 64))
BOXES_AN_IMAGE = 7  # As in COCO.
SUBJECTS_A_SHARD, ROWS_A_TAR, LINES_A_FILE = 50, 1000, 500_000
ROWS_A_SHARD, ROWS_A_GROUP = 10_000, 100
SELECTION = {"filters": [("aesthetic", ">", 4.5)], "keep": ["aesthetic"]}  # Every row passes.
CATEGORIES, FRAMES_A_SEQUENCE = 8, 40
FRAME_FILES = ("rgb.png", "mask.png", "box.txt", "feat16.png")
LINKS_A_FILE = 20_000  # File systems limit them.
WORDS = ("a", "the", "of", "with", "two", "small", "dog", "street", "kitchen", "standing", "café")


class Data(NamedTuple):
    """A data set on disk.

    Attributes:
        module: Takes the options that all DataModules have, and returns one for this data.
        grow: Adds a frame, a shard or a file of lines.
    """

    module: Callable[..., BaseDataModule]
    grow: Callable[[], None] | None = None


def region(folder: Path, count: int) -> Data:
    """A COCO instances file, for proposal mode."""
    names = _write_images(folder)
    images = (
        {"id": number, "file_name": names[size], "height": size[0], "width": size[1]}
        for number, size in zip(range(count), cycle(SIZES))
    )
    boxes = (
        {"id": n, "image_id": n % count, "category_id": 1, "bbox": [n % 29, n % 23, 30.5, 32.25]}
        for n in range(count * BOXES_AN_IMAGE)
    )
    with (folder / "instances.json").open("w") as file:
        file.write('{"categories": [{"id": 1, "name": "shape"}]')
        for key, entries in (("images", images), ("annotations", boxes)):
            file.write(f', "{key}": [{json.dumps(next(entries))}')
            file.writelines(f",{json.dumps(entry)}" for entry in entries)
            file.write("]")
        file.write("}")
    options = {"mode": "proposal", "image_size": SIDE, "crop_size": 16, "max_boxes": 4}
    return Data(partial(RegionDistillDataModule, folder / "instances.json", folder, **options))


def subject(folder: Path, count: int) -> Data:
    """Links to one shard, each of which is scanned for itself."""
    files = write_subject_data(folder, shards=1, accepted=min(count, SUBJECTS_A_SHARD))
    (original,) = files.shards.iterdir()

    def add_shard(name: int | str) -> None:
        (files.shards / f"link-{name}.tar").symlink_to(original)

    for number in range(1, count // SUBJECTS_A_SHARD):
        add_shard(number)
    options = {"image_size": SIDE, "subject_size": 32, "backgrounds": files.backgrounds}
    return Data(partial(SubjectPromptDataModule, files.shards, **options), lambda: add_shard("new"))


def quadruped(folder: Path, count: int) -> Data:
    """A tree of sequences of hard links to a few frames."""

    def add_frame(position: int) -> None:
        for suffix in FRAME_FILES:
            os.link(f"{original}_{suffix}", f"{sequence}/{position:07}_{suffix}")

    for frame in range(count):
        if frame % LINKS_A_FILE == 0:
            drawn = write_quadruped_data(folder / f"drawn_{frame}", frames=1, few_shot_images=0)
            original = drawn / "large_scale/horse/train/seq_000/0000000"
        number, position = divmod(frame, FRAMES_A_SEQUENCE)
        if position == 0:
            sequence = folder / f"tree/large_scale/animal_{number % CATEGORIES}/train/{number:06}"
            sequence.mkdir(parents=True)
        add_frame(position)
    options = {"image_size": SIDE, "mask_size": SIDE, "feature_channels": 16, "flip": True}
    module = partial(QuadrupedDataModule, folder / "tree", **options)
    return Data(module, partial(add_frame, FRAMES_A_SEQUENCE))


def super_resolution(folder: Path, count: int) -> Data:
    """JSONL files, which text-to-image indexes in the same way."""
    names, captions = _write_images(folder), _captions()
    entries = (
        {"image_path": names[size], "h_div_w": size[0] / size[1], "long_caption": next(captions)}
        for size in islice(cycle(SIZES), 1000)
    )
    lines = cycle([json.dumps(entry | {"text": "A drawing."}) + "\n" for entry in entries])

    def add_file(start: int, length: int) -> None:
        with (folder / f"from-{start:010}-on.jsonl").open("w") as file:
            file.writelines(islice(lines, length))

    for start in range(0, count, LINES_A_FILE):
        add_file(start, min(LINES_A_FILE, count - start))
    resolution = {height / width: (height, width) for height, width in SIZES}
    module = partial(SuperResolutionDataModule, folder, resolution=resolution)
    return Data(module, partial(add_file, count, ROWS_A_SHARD))


def tar_image(folder: Path, count: int) -> Data:
    """One TSV over links to one tar of images."""
    files = {size: simplejpeg.encode_jpeg(_draw(size)) for size in SIZES}
    manifest = _write_rows(folder, count, "jpg", files)
    return Data(partial(TarCaptionDataModule, manifest, image_size=SIDE))


def tar_video(folder: Path, count: int) -> Data:
    """The same with videos of eight frames."""
    files = {size: encode_video([_draw(size)] * 8, 8) for size in SIZES}
    manifest = _write_rows(folder, count, "mp4", files)
    return Data(partial(TarCaptionDataModule, manifest, image_size=SIDE, clip="2:4"))


def captioned(write: Callable[[Path, int], None], folder: Path, count: int) -> Data:
    """Captioned images that are filtered and have a kept column."""
    in_fork(partial(write, folder, count))  # Else indexing would reuse the writer's memory unseen.

    def add_shard() -> None:
        for path in list(folder.glob("00000.*")):
            path.with_stem("new").symlink_to(path)

    return Data(partial(CaptionedDataModule, folder, image_size=SIDE, **SELECTION), add_shard)


def _write_webdataset(folder: Path, count: int) -> None:
    """Shards with sidecars, as img2dataset writes them."""
    files = {size: simplejpeg.encode_jpeg(_draw(size)) for size in SIZES}
    with TarWriter(str(folder / "original")) as tar:
        for n, size in zip(range(min(count, ROWS_A_SHARD)), cycle(SIZES)):
            tar.write({"__key__": f"{n:09}", "jpg": files[size], "txt": b"", "json": b"{}"})
    for shard, columns in enumerate(_columns(count, ROWS_A_SHARD)):
        (folder / f"{shard:05}.tar").symlink_to("original")
        keys = [f"{n:09}" for n in range(len(columns["caption"]))]
        table = pa.table(columns | {"key": keys, "status": ["success"] * len(keys)})
        pq.write_table(table, folder / f"{shard:05}.parquet")


def _write_parquet(folder: Path, count: int) -> None:
    """Files with the images inside and their sizes in columns, in Hugging Face's row groups."""
    files = {size: simplejpeg.encode_jpeg(_draw(size)) for size in SIZES}
    for number, columns in enumerate(_columns(count, ROWS_A_SHARD)):
        images = [files[size] for size in zip(columns["height"], columns["width"], strict=True)]
        table = pa.table(columns | {"image": images})
        pq.write_table(table, folder / f"{number:05}.parquet", ROWS_A_GROUP)


def _columns(count: int, step: int) -> Iterator[dict[str, list]]:
    captions = _captions()
    for start in range(0, count, step):
        sizes = list(islice(cycle(SIZES), min(step, count - start)))
        yield {
            "caption": [f"{next(captions)} {next(captions)}" for _ in sizes],
            "height": [height for height, _ in sizes],
            "width": [width for _, width in sizes],
            "aesthetic": [5 + n % 97 / 100 for n in range(len(sizes))],
        }


def _draw(size: Size) -> Array:
    return draw_scene(np.random.default_rng(0), size).image


def _write_images(folder: Path) -> dict[Size, str]:
    names = {size: f"{number:012}.jpg" for number, size in enumerate(SIZES)}
    for size, name in names.items():
        (folder / name).write_bytes(simplejpeg.encode_jpeg(_draw(size)))
    return names


def _captions() -> Iterator[str]:
    """Yield sentences, 2% of them with the quotes that slow a TSV parser."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=11)) for _ in range(980)]
    texts += ['"big dog', '"a ""quoted"" word"'] * 10
    while True:
        yield rng.choice(texts)


def _write_rows(folder: Path, count: int, suffix: str, files: dict[Size, bytes]) -> Path:
    """Write rows with a short and a long caption, and return their manifest."""
    members = {f"{n:09}.{suffix}": size for n, size in zip(range(ROWS_A_TAR), cycle(SIZES))}
    write_tar(
        folder / "original.tar", {name: files[size] for name, size in members.items()}.items()
    )
    captions = _captions()
    with (folder / "rows.tsv").open("w", encoding="utf-8") as file:
        file.write("tar\tfile\twidth\theight\tcaption\tlong_caption\n")
        for start in range(0, count, ROWS_A_TAR):
            tar = folder / f"{start // ROWS_A_TAR:05}.tar"
            tar.symlink_to("original.tar")
            for name, (height, width) in islice(members.items(), count - start):
                texts = f"{next(captions)}\t{next(captions)} {next(captions)}"
                file.write(f"{tar.name}\t{name}\t{width}\t{height}\t{texts}\n")
    manifest = folder / "manifest.tsv"
    manifest.write_text("tsv\tcaption\nrows.tsv\tcaption:long_caption|0.25:0.75\n")
    return manifest


class Family(NamedTuple):
    """A writer, and the number of records that it is asked for by default."""

    write: Callable[[Path, int], Data]
    usual: int


FAMILIES = {
    "region": Family(region, 20_000),
    "subject": Family(subject, 500),
    "quadruped": Family(quadruped, 20_000),
    "super-resolution": Family(super_resolution, 100_000),
    "tar-image": Family(tar_image, 100_000),
    "tar-video": Family(tar_video, 10_000),
    "webdataset": Family(partial(captioned, _write_webdataset), 100_000),
    "parquet": Family(partial(captioned, _write_parquet), 100_000),
}
