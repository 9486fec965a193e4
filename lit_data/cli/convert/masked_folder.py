"""A folder of images and a folder of their masks, paired by name."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from lit_data.cli.convert.source_folder import UNUSABLE_NAME, Result, SourceFolder
from lit_data.credentials import without_secrets
from lit_data.readers.media import caption_file_of, caption_files, extension_of, media_kind
from lit_data.storage.files import Storage, is_remote, join, resolve
from lit_data.storage.folders import files_below

_MASK_SUFFIX = re.compile(r"[_.-]mask$", re.IGNORECASE)


class Pair(NamedTuple):
    """The paths of an image and its mask. `stem` is the image's below its folder, less the type."""

    stem: str
    image: str
    mask: str


class MaskedFolder(SourceFolder):
    """Pairs each `a.jpg` with the `a.png`, `a_mask.png` or `a.jpg.png` at its place among masks.

    The two folders may be one, or lie one within the other.

    Attributes:
        pairs: The images that have exactly one mask, and no namesake.
        stems: Those of all images, usable or not, and of masks whose image is missing.
    """

    def __init__(self, storage: Storage, images: str, masks: str) -> None:
        self.images, self.masks = _real(images), _real(masks)
        shared = os.path.commonprefix([self.images, self.masks])  # noqa: RUF071
        super().__init__(storage, shared.rpartition("/")[0])
        self.pairs: list[Pair] = []
        self.stems: set[str] = set()
        self._unclaimed: set[str] = set()
        self._image_names = self._list_images(self.images, other=self.masks)
        if self.images == self.masks:
            mask_names = _masks_among(self._image_names)
            self._image_names = sorted(set(self._image_names).difference(mask_names))
        else:
            mask_names = self._list_images(self.masks, other=self.images)
        self._pair_up(mask_names)

    def sidecars(self, folder: str, suffix: str, noun: str) -> dict[str, str]:
        """Return the paths of files such as `a.txt` or `a.jpg.txt` below a folder, by stem."""
        folder = _real(folder)
        files = caption_files(files_below(self.storage, folder), suffix)
        found = {_stem(name): caption_file_of(name, files) for name in self._image_names}
        for stem, _, mask in self.pairs:
            found[stem] = found[stem] or caption_file_of(mask[len(self.masks) + 1 :], files)
        for name in sorted(set(files.values()).difference(found.values())):
            self._leave_out(join(folder, name), f"{noun} of nothing")
        self._unclaimed -= {join(folder, name) for name in files.values()}
        return {stem: join(folder, name) for stem, name in found.items() if name}

    def claim(self, path: str) -> None:
        """Keep a file that is used out of the report, should it lie among the images or masks."""
        self._unclaimed.discard(_real(path))

    def read(self, convert: Callable[[Pair], Result], pairs: Sequence[Pair]) -> Iterator[Result]:
        """Yield what a function makes of each sound pair. Fail at the end if none was sound."""
        yield from self._read_each(convert, pairs, "images")
        for path in sorted(self._unclaimed):
            self._leave_out(path, "unknown kind of file")
        if not self.count:
            raise self._nothing_usable(
                f"{self.images} has no usable images",
                "Check `images` and `masks`: the mask of dogs/a.jpg is dogs/a.png, "
                "dogs/a_mask.png or dogs/a.jpg.png.",
            )

    def _name_of(self, path: str) -> str:
        return without_secrets(path).removeprefix(without_secrets(f"{self.root}/"))

    def _list_images(self, folder: str, other: str) -> list[str]:
        """Return the image files below a folder, but not those of another that lies within it."""
        names = files_below(self.storage, folder)
        if other.startswith(f"{folder}/"):
            names = [name for name in names if not join(folder, name).startswith(f"{other}/")]
        self._unclaimed |= {join(folder, name) for name in names if media_kind(name) != "images"}
        return [name for name in names if media_kind(name) == "images"]

    def _pair_up(self, mask_names: list[str]) -> None:
        images, masks = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        for name in self._image_names:
            images[_stem(name)].append(join(self.images, name))
        for name in mask_names:
            masks[_owner_of(name, images)].append(join(self.masks, name))
        self.stems = {*images, *masks}
        for stem in sorted(self.stems):
            if fault := self._fault_of(stem, images[stem], masks[stem]):
                for path in images[stem] or masks[stem]:
                    self._leave_out(path, *fault)
            else:
                self.pairs.append(Pair(stem, images[stem][0], masks[stem][0]))

    def _fault_of(self, stem: str, images: list[str], masks: list[str]) -> tuple[str, str] | None:
        """Return a reason and a detail unless the files of a stem are one image and one mask."""
        if not images or not masks:
            return "no mask" if images else "mask of nothing", ""
        if len(images) > 1:
            return "images of the same name", "rename all but one"
        if len(masks) > 1:
            return "several masks", f"keep one of {', '.join(map(self._name_of, masks))}"
        return ("unusable name", "rename it") if UNUSABLE_NAME.search(stem) else None


def _owner_of(mask: str, stems: Collection[str]) -> str:
    """Return the stem of a mask's image. A whole match wins, for photos such as `face_mask.jpg`."""
    if (stem := _stem(mask)) in stems:
        return stem
    bare = _MASK_SUFFIX.sub("", stem)
    return _stem(bare) if bare not in stems and media_kind(bare) == "images" else bare


def _masks_among(names: list[str]) -> list[str]:
    """Pick the masks of a folder that holds the images too. `a.png` is one beside `a.jpg`."""
    marked = {name for name in names if _owner_of(name, ()) != _stem(name)}
    photos = {_stem(name) for name in names if extension_of(name) != "png"}
    beside = {name for name in names if extension_of(name) == "png" and _stem(name) in photos}
    return sorted(marked | beside)


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _real(path: str) -> str:
    """Spell a path in one way, so that it shows whether two folders overlap."""
    path = resolve(path)
    return path.rstrip("/") if is_remote(path) else os.path.realpath(path)
