"""A folder of images or videos with a caption file for each, as the converters read it."""

import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Size, size_of
from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.loading.workers import available_cpus
from lit_data.plans.seeding import hash_key
from lit_data.progress import progress_bar
from lit_data.readers.images.decode import decode_image
from lit_data.readers.images.pillow import pillow_settings
from lit_data.readers.media import (
    MediaKind,
    caption_file_of,
    caption_files,
    decode_caption,
    media_kind,
)
from lit_data.readers.video.clips import ClipReader
from lit_data.storage.files import Blob, Storage, join
from lit_data.storage.folders import walk

# What would not come back from a JSONL line or a TSV cell as it was written.
_UNUSABLE_NAME = re.compile(r"[\x00-\x1f\\\ud800-\udfff]|^\s")
_VIDEO_SECONDS = 3600
_THREADS = min(8, available_cpus())
_FILES_AT_A_TIME: dict[MediaKind, int] = {"images": 8 * _THREADS, "videos": _THREADS}


class Captioned(NamedTuple):
    """An image or video that decodes, with its path below the folder and its upright size."""

    name: str
    content: bytes
    size: Size
    caption: str


class _Pair(NamedTuple):
    name: str
    caption_name: str


class CaptionedFolder:
    """Pairs each `a.jpg` below a folder with the `a.jpg.txt` or `a.txt` beside it.

    `caption_suffix` matches in any case. `kinds` are the kinds of file that the output can hold.

    Attributes:
        left_out: Every file that cannot be used. Reading adds those that do not decode.
        count: How many samples have been read.
    """

    def __init__(
        self, storage: Storage, root: str, caption_suffix: str, kinds: Collection[MediaKind]
    ) -> None:
        self.storage = storage
        self.root = root.removesuffix("/")
        dot = "" if caption_suffix.startswith((".", "_", "-")) else "."
        self.caption_suffix = dot + caption_suffix.lower()
        self.left_out: list[BadSampleError] = []
        self.count = 0
        self._pairs: dict[MediaKind, list[_Pair]] = {kind: [] for kind in kinds}
        for folder, listing in walk(storage, root):
            prefix = join(folder, "").removeprefix(f"{self.root}/")
            self._pair_up([prefix + name for name in listing.files])

    def read(self, kind: MediaKind) -> Iterator[Captioned]:
        """Yield the sound files of a kind, in a fixed shuffle, so that no shard is of one class."""
        pairs = sorted(self._pairs[kind], key=lambda pair: hash_key(pair.name))
        read, step = partial(or_error, self._read, kind), _FILES_AT_A_TIME[kind]
        bar = progress_bar("Converting", kind, total=len(pairs))
        # Held throughout, or each thread would put back Pillow's settings under the others.
        settings = pillow_settings(self.storage.max_pixels)
        with closing(bar), settings, ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(pairs), step):
                for found in pool.map(read, pairs[start : start + step]):
                    bar.update()
                    if isinstance(found, BadSampleError):
                        self._leave_out(found.source, found.reason, found.detail)
                    else:
                        self.count += 1
                        yield found

    def require_samples(self) -> None:
        """Fail, saying why, if nothing could be read."""
        if not self.count:
            first = {error.reason: str(error) for error in reversed(self.left_out)}
            cause = f"Left out, for example: {'; '.join(first.values())}. " if first else ""
            raise LitDataError(
                f"{self.root} has no usable {' or '.join(self._pairs)}. {cause}Each "
                f"needs a caption beside it, such as a{self.caption_suffix} for a.jpg. Check "
                "`folder` and `caption_suffix`."
            )

    def _pair_up(self, names: list[str]) -> None:
        """Sort out the files of one folder."""
        captions = caption_files(names, self.caption_suffix)
        unused = set(names)
        for name in names:
            if kind := media_kind(name):
                caption_name = caption_file_of(name, captions)
                unused -= {name, caption_name}
                if kind not in self._pairs:
                    self._leave_out(name, f"this format holds no {kind}")
                elif _UNUSABLE_NAME.search(name):
                    self._leave_out(name, "unusable name", "rename it")
                elif caption_name is None:
                    self._leave_out(name, "no caption")
                else:
                    self._pairs[kind].append(_Pair(name, caption_name))
        for name in sorted(unused):
            is_caption = name.lower().endswith(self.caption_suffix)
            self._leave_out(name, "caption of nothing" if is_caption else "unknown kind of file")

    def _leave_out(self, name: str, reason: str, detail: str = "") -> None:
        self.left_out.append(BadSampleError(name.removeprefix(f"{self.root}/"), reason, detail))

    def _read(self, kind: MediaKind, pair: _Pair) -> Captioned:
        caption = self._caption(pair)
        blob = self._content(pair.name, self.storage.max_member_size)
        size = size_of(decode_image(blob, upright=True)) if kind == "images" else _video_size(blob)
        return Captioned(pair.name, blob.data, size, caption)

    def _caption(self, pair: _Pair) -> str:
        """Return a caption file's text on one line."""
        blob = self._content(pair.caption_name, self.storage.max_line_length)
        try:
            words = decode_caption(blob).split()
        except BadSampleError as error:
            detail = f"in {pair.caption_name}, {error.detail}"
            raise BadSampleError(pair.name, error.reason, detail) from error
        if not words:
            raise BadSampleError(pair.name, "empty caption")
        return " ".join(words)

    def _content(self, name: str, limit: int) -> Blob:
        path = f"{self.root}/{name}"
        if self.storage.exists(path) and (size := self.storage.info(path)["size"] or 0) > limit:
            raise BadSampleError(name, "file too large", f"{size:,} bytes is over {limit:,}")
        return self.storage.read_sample(path)


def _video_size(blob: Blob) -> Size:
    """Decode every frame, as training may draw any, and keep a pixel of each."""
    clip = ClipReader("auto", _VIDEO_SECONDS).read(
        blob, lambda video: np.arange(video.frame_count), lambda frame: frame[0, 0].copy()
    )
    return clip.source_size
