"""A folder of images or videos with a caption file for each, as the converters read it."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Size, size_of
from lit_data.cli.convert.source_folder import UNUSABLE_NAME, SourceFolder
from lit_data.plans.seeding import hash_key
from lit_data.readers.images.decode import decode_image
from lit_data.readers.media import MediaKind, caption_file_of, caption_files, media_kind
from lit_data.readers.video.clips import ClipReader
from lit_data.storage.files import Blob, Storage, join
from lit_data.storage.folders import walk

_VIDEO_SECONDS = 3600


class Captioned(NamedTuple):
    """An image or video that decodes, with its path below the folder and its upright size."""

    name: str
    content: bytes
    size: Size
    caption: str


class _Pair(NamedTuple):
    name: str
    caption_name: str


class CaptionedFolder(SourceFolder):
    """Pairs each `a.jpg` below a folder with the `a.jpg.txt` or `a.txt` beside it.

    `caption_suffix` matches in any case. `kinds` are the kinds of file that the output can hold.
    """

    def __init__(
        self, storage: Storage, root: str, caption_suffix: str, kinds: Collection[MediaKind]
    ) -> None:
        super().__init__(storage, root)
        dot = "" if caption_suffix.startswith((".", "_", "-")) else "."
        self.caption_suffix = dot + caption_suffix.lower()
        self._pairs: dict[MediaKind, list[_Pair]] = {kind: [] for kind in kinds}
        for folder, listing in walk(storage, root):
            prefix = join(folder, "").removeprefix(f"{self.root}/")
            self._pair_up([prefix + name for name in listing.files])

    def read(self, kind: MediaKind) -> Iterator[Captioned]:
        """Yield the sound files of a kind, in a fixed shuffle, so that no shard is of one class."""
        pairs = sorted(self._pairs[kind], key=lambda pair: hash_key(pair.name))
        return self._read_each(partial(self._read, kind), pairs, kind)

    def require_samples(self) -> None:
        """Fail, saying why, if nothing could be read."""
        if not self.count:
            raise self._nothing_usable(
                f"{self.root} has no usable {' or '.join(self._pairs)}",
                f"Each needs a caption beside it, such as a{self.caption_suffix} for a.jpg. Check "
                "`folder` and `caption_suffix`.",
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
                elif UNUSABLE_NAME.search(name):
                    self._leave_out(name, "unusable name", "rename it")
                elif caption_name is None:
                    self._leave_out(name, "no caption")
                else:
                    self._pairs[kind].append(_Pair(name, caption_name))
        for name in sorted(unused):
            is_caption = name.lower().endswith(self.caption_suffix)
            self._leave_out(name, "caption of nothing" if is_caption else "unknown kind of file")

    def _read(self, kind: MediaKind, pair: _Pair) -> Captioned:
        caption = self.read_caption(f"{self.root}/{pair.caption_name}", pair.name)
        blob = self.read_file(f"{self.root}/{pair.name}", self.storage.max_member_size)
        size = size_of(decode_image(blob, upright=True)) if kind == "images" else _video_size(blob)
        return Captioned(pair.name, blob.data, size, caption)


def _video_size(blob: Blob) -> Size:
    """Decode every frame, as training may draw any, and keep a pixel of each."""
    clip = ClipReader("auto", _VIDEO_SECONDS).read(
        blob, lambda video: np.arange(video.frame_count), lambda frame: frame[0, 0].copy()
    )
    return clip.source_size
