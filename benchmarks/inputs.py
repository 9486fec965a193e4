"""Data sets of many kinds, all drawn from the user's photos. No two samples have the same bytes."""

import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from pathlib import Path

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageOps

from benchmarks.processes import in_fork
from lit_data.testing.captioned import Item, write_folder, write_webdataset
from lit_data.testing.videos import encode_video
from lit_data.writers import encode_image

Size = tuple[int, int]
"""A width and a height, as Pillow takes them."""

FRAME_RATE, SEGMENT_SECONDS = 24, 10
PAIR_SCALE = 4
_TILE, _MOST_TILES = (600, 400), 500
_SHARDS, _ROWS_A_GROUP, _FILES_A_FOLDER = 8, 100, 1000


@dataclass(frozen=True)
class Input:
    """A data set that is written on first use.

    Attributes:
        name: What its folder's name begins with.
        count: Its samples.
        write: Fills a folder, given the photos and this input.
        suffix: The samples' file type.
        size: That of its images or frames. With None they are the photos as they are.
        seconds: The length of its videos.
        bit_rate: Their bits a second.
        key_interval: The frames from one of their key frames to the next.
    """

    name: str
    count: int
    write: Callable[[list[Path], "Input", Path], None]
    suffix: str = "jpg"
    size: Size | None = None
    seconds: int = 0
    bit_rate: int = 2_500_000
    key_interval: int = FRAME_RATE * SEGMENT_SECONDS

    def made_in(self, folder: Path, photos: list[Path]) -> Path:
        """Return its own folder, which is written unless an earlier run left it."""
        sizes = [(photo.name, photo.stat().st_size) for photo in photos]
        settings = [value for value in vars(self).values() if not callable(value)]
        digest = hashlib.sha256(repr((sizes, settings)).encode()).hexdigest()[:8]
        return kept(folder / f"{self.name}-{digest}", partial(self.write, photos, self))


@contextmanager
def data_folder(given: Path | None) -> Iterator[Path]:
    """Yield the folder that the user gave for the inputs, or else a temporary one."""
    with ExitStack() as stack:
        folder = given or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        yield folder.absolute()


def kept(folder: Path, write: Callable[[Path], None]) -> Path:
    """Return a folder with its files in the page cache. If it is missing, a fork fills it."""
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        in_fork(partial(write, unfinished))
        unfinished.rename(folder)
        os.sync()  # Else the system would write it out during a measurement.
    _read_all(folder)
    return folder


def _read_all(folder: Path) -> None:
    buffer, seen = bytearray(2**20), set()
    for path in filter(Path.is_file, folder.rglob("*")):
        if (inode := path.stat().st_ino) not in seen:
            seen.add(inode)
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass


def caption_of(number: int) -> str:
    """Return a sample's caption, which no other sample has."""
    return f"A photo of an everyday scene, number {number}."


def mosaic(photos: list[Path], number: int, size: Size) -> Image.Image:
    """Tile photos in an order and at an offset of the number's own, which keeps their detail."""
    rng, image = np.random.default_rng(number), Image.new("RGB", size)
    places = (range(-rng.integers(s), side, s) for side, s in zip(size, _TILE, strict=True))
    for place in product(*places):
        image.paste(_tile(photos[rng.integers(len(photos))]), place)
    return image


@lru_cache(maxsize=_MOST_TILES)
def _tile(photo: Path) -> Image.Image:
    with Image.open(photo) as image:
        return ImageOps.fit(image.convert("RGB"), _TILE)


def _thumbnail(photos: list[Path], number: int, size: Size) -> Image.Image:
    """Shrink a square of a photo, whose place and side are the number's own."""
    rng, (width, height) = np.random.default_rng(number), _TILE
    side = rng.uniform(0.7, 1) * height
    left, top = rng.uniform(0, (width - side, height - side))
    tile = _tile(photos[number % min(len(photos), _MOST_TILES)])
    return tile.resize(size, box=(left, top, left + side, top + side), reducing_gap=2)


def _item(photos: list[Path], given: Input, number: int) -> Item:
    if given.size:
        draw = _thumbnail if given.size[0] < _TILE[1] else mosaic
        kind = Image.registered_extensions()[f".{given.suffix}"]
        content = encode_image(draw(photos, number, given.size), kind, quality=90)
    else:
        content = _with_comment(photos[number % len(photos)].read_bytes(), b"%d" % number)
    with Image.open(io.BytesIO(content)) as image:
        size = image.height, image.width
    return Item(f"{number:06}.{given.suffix}", content, caption_of(number), size, {})


def items_of(photos: list[Path], given: Input) -> list[Item]:
    """Draw an input's captioned images."""
    return [_item(photos, given, number) for number in range(given.count)]


def _with_comment(jpeg: bytes, comment: bytes) -> bytes:
    """Insert a comment after a JPEG's first segment."""
    end = 4 + int.from_bytes(jpeg[4:6])
    return jpeg[:end] + b"\xff\xfe" + (2 + len(comment)).to_bytes(2) + comment + jpeg[end:]


def as_shards(photos: list[Path], given: Input, folder: Path) -> None:
    """Write tars and Parquet sidecars, as img2dataset does."""
    write_webdataset(folder, items_of(photos, given), -(-given.count // _SHARDS))


def as_parquet(photos: list[Path], given: Input, folder: Path) -> None:
    """Write one Parquet file, with the row groups that `datasets` gives to images."""
    rows = [
        {"image": {"bytes": item.content, "path": item.name}, "text": item.caption}
        for item in items_of(photos, given)
    ]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, folder / "train.parquet", _ROWS_A_GROUP, use_dictionary=False)


def as_files(photos: list[Path], given: Input, folder: Path) -> None:
    """Write loose images, each with a caption file."""
    write_folder(folder, items_of(photos, given))


def as_pairs(photos: list[Path], given: Input, folder: Path) -> None:
    """Write captioned images into `high`, and bicubic copies of a quarter the size into `low`."""
    as_files(photos, given, folder / "high")
    (folder / "low").mkdir()
    for path in (folder / "high").glob(f"*.{given.suffix}"):
        with Image.open(path) as image:
            low = image.resize((image.width // PAIR_SCALE, image.height // PAIR_SCALE))
        low.save(folder / "low" / path.name)


def as_links(photos: list[Path], given: Input, folder: Path) -> None:
    """Write a tree of captioned photos. All folders hold hard links to the first one's images."""
    for number in range(given.count):
        part, place = divmod(number, _FILES_A_FOLDER)
        path = folder / f"{part:03}/{number:06}.jpg"
        path.parent.mkdir(exist_ok=True)
        if part:
            path.hardlink_to(folder / f"000/{place:06}.jpg")
        else:
            path.write_bytes(_item(photos, given, number).content)
        path.with_suffix(".txt").write_text(caption_of(number))


def as_videos(photos: list[Path], given: Input, folder: Path) -> None:
    """Write captioned H.264 videos, which repeat one encoded pan over a mosaic."""
    seconds = min(given.seconds, SEGMENT_SECONDS)
    options = {"preset": "veryfast", "b": str(given.bit_rate), "g": str(given.key_interval)}
    segment = encode_video(_pan(photos, given.size, seconds), FRAME_RATE, options=options)
    for number in range(given.count):
        path = folder / f"{number:06}.mp4"
        with av.open(path, "w") as output:
            output.metadata["title"] = caption_of(number)
            _repeat(segment, seconds, given.seconds // seconds, output)
        path.with_suffix(".txt").write_text(caption_of(number))


def _pan(photos: list[Path], size: Size, seconds: int) -> Iterator[np.ndarray]:
    backdrop = np.asarray(mosaic(photos, 0, (2 * size[0], 2 * size[1])))
    for progress in np.linspace(0, 1, seconds * FRAME_RATE):
        zoom, (left, top) = 1 + progress / 4, -progress * np.array(size)
        yield cv2.warpAffine(backdrop, np.array([[zoom, 0, left], [0, zoom, top]]), size)


def _repeat(segment: bytes, seconds: int, times: int, output: av.container.OutputContainer) -> None:
    """Copy a video's packets several times over, without encoding them again."""
    for number in range(times):
        with av.open(io.BytesIO(segment)) as source:
            stream = source.streams.video[0]
            if not number:
                copy = output.add_stream_from_template(stream)
            shift = int(number * seconds / stream.time_base)
            for packet in source.demux(stream):
                if packet.size:
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = copy
                    output.mux(packet)
