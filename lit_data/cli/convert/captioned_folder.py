"""Converting a folder with a caption file for each image or video: to JSONL, or to tars."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple, get_args

import msgspec
import numpy as np
from typing_extensions import override

from lit_data.arrays import Size, size_of
from lit_data.checks import PositiveInt, checked
from lit_data.cli.convert.conversion import UNUSABLE_NAME, Conversion, local_output
from lit_data.cli.output import counted, show
from lit_data.errors import LitDataError
from lit_data.families.super_resolution.buckets import buckets_of, nearest
from lit_data.plans.seeding import hash_key
from lit_data.readers.images.decode import decode_image
from lit_data.readers.media import MediaKind, media_kind
from lit_data.readers.text import caption_file_of, caption_files
from lit_data.readers.video.clips import ClipReader
from lit_data.storage.files import Blob, Storage, is_remote, join, resolve
from lit_data.storage.folders import walk
from lit_data.writers import write_tar, write_tsv

_VIDEO_TIMEOUT = 3600
_FULL_TAR_BYTES = 2**30  # So that a window of video shards fits into the default cache.


def folder_to_jsonl(folder: str, out: str, caption_suffix: str = ".txt") -> None:
    """Write a `meta_folder` for TextToImageDataModule or SuperResolutionDataModule.

    Args:
        folder: Images at any depth, each with its caption beside it: a.txt or a.jpg.txt for a.jpg.
            They are not copied.
        out: A new local folder for the JSONL files.
        caption_suffix: How the names of the caption files end.
    """
    source = CaptionedFolder(Storage(), resolve(folder), caption_suffix, ["images"])
    _convert(source, local_output(out), _write_metadata)


def folder_to_tars(
    folder: str, out: str, caption_suffix: str = ".txt", shard_size: int = 1000
) -> None:
    """Write tars and the manifests images.tsv and videos.tsv for TarCaptionDataModule.

    Args:
        folder: Images and videos at any depth, each with its caption beside it: a.txt or a.jpg.txt
            for a.jpg. They are copied as they are.
        out: A new local folder.
        caption_suffix: How the names of the caption files end.
        shard_size: The most files in a tar. A tar also ends once it has 1 GiB.
    """
    checked("shard_size", shard_size, PositiveInt)
    source = CaptionedFolder(Storage(), resolve(folder), caption_suffix, ["images", "videos"])
    _convert(source, local_output(out), partial(_write_tars, shard_size=shard_size))


class Captioned(NamedTuple):
    """An image or video that decodes, with its path below the folder and its upright size."""

    name: str
    content: bytes
    size: Size
    caption: str


class CaptionedFolder(Conversion):
    """Pairs each `a.jpg` below a folder with the `a.jpg.txt` or `a.txt` beside it.

    `caption_suffix` matches in any case. `kinds` are the kinds of file that the output can hold.
    """

    def __init__(
        self, storage: Storage, root: str, caption_suffix: str, kinds: Collection[MediaKind]
    ) -> None:
        super().__init__(storage, root)
        dot = "" if caption_suffix.startswith((".", "_", "-")) else "."
        self.caption_suffix = dot + caption_suffix.lower()
        self._pairs: dict[MediaKind, list[tuple[str, str]]] = {kind: [] for kind in kinds}
        for folder, listing in walk(storage, root):
            prefix = join(folder, "").removeprefix(f"{self.root}/")
            self._pair_up([prefix + name for name in listing.files])

    def read(self, kind: MediaKind) -> Iterator[Captioned]:
        """Yield the sound files of a kind, in a fixed shuffle, so that no shard is of one class."""
        pairs = sorted(self._pairs[kind], key=lambda pair: hash_key(pair[0]))
        return self.read_each(partial(self._read, kind), pairs, kind)

    @override
    def nothing_usable(self) -> LitDataError:
        return LitDataError(
            f"{self.root} has no usable {' or '.join(self._pairs)}. {self.examples()}"
            f"Each needs a caption beside it, such as a{self.caption_suffix} for a.jpg. Check "
            "`folder` and `caption_suffix`."
        )

    def _pair_up(self, names: list[str]) -> None:
        """Pair the files of one folder, and leave out those that have no partner."""
        captions = caption_files(names, self.caption_suffix)
        unused = set(names)
        for name in names:
            if kind := media_kind(name):
                caption_name = caption_file_of(name, captions)
                unused -= {name, caption_name}
                if kind not in self._pairs:
                    self.leave_out(name, f"this format holds no {kind}")
                elif UNUSABLE_NAME.search(name):
                    self.leave_out(name, "unusable name", "rename it")
                elif caption_name is None:
                    self.leave_out(name, "no caption")
                else:
                    self._pairs[kind].append((name, caption_name))
        for name in sorted(unused):
            is_caption = name.lower().endswith(self.caption_suffix)
            self.leave_out(name, "caption of nothing" if is_caption else "unknown kind of file")

    def _read(self, kind: MediaKind, pair: tuple[str, str]) -> Captioned:
        name, caption_name = pair
        caption = self.read_caption(f"{self.root}/{caption_name}", name)
        blob = self.read_file(f"{self.root}/{name}")
        size = size_of(decode_image(blob, upright=True)) if kind == "images" else _video_size(blob)
        return Captioned(name, blob.data, size, caption)


def _video_size(blob: Blob) -> Size:
    """Decode every frame, as training may draw any, and keep a pixel of each."""
    clip = ClipReader("auto", _VIDEO_TIMEOUT).read(
        blob, lambda video: np.arange(video.frame_count), lambda frame: frame[0, 0].copy()
    )
    return clip.source_size


def _convert(
    source: CaptionedFolder, output: Path, write: Callable[[CaptionedFolder, Path], None]
) -> None:
    with source.new_folder(output) as folder:
        write(source, folder)
    files = ", ".join(sorted(path.name for path in output.iterdir()))
    show(f"Wrote {counted(source.count, 'sample')} to {output}: {files}", *source.report())


def _write_metadata(source: CaptionedFolder, folder: Path) -> None:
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


def _write_tars(source: CaptionedFolder, folder: Path, shard_size: int) -> None:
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
