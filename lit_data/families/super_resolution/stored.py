"""Text features and latents that were computed beforehand, in a file for each image."""

import posixpath
from collections.abc import Sequence

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import BadSampleError
from lit_data.families.super_resolution.buckets import Scale
from lit_data.readers.array_files import read_npz
from lit_data.sources.infinity import JsonlEntry, takes_short
from lit_data.storage.files import Storage
from lit_data.storage.locations import below_any_folder, find_location, require_any

_FEATURES = "t5_feat"


class TextFeatures:
    """A folder of `<image stem>.short.npz` and `<image stem>.long.npz` files.

    It mirrors the images' subfolders, and is checked with a few `examples`. `short_probability`
    says which of their files are needed.
    """

    def __init__(
        self,
        storage: Storage,
        folder: str,
        examples: Sequence[JsonlEntry],
        max_length: int,
        short_probability: float,
    ) -> None:
        self.storage = storage
        self.max_length = max_length
        names = [self._name(entry, short=short_probability == 1) for entry in examples]
        self.location = find_location(storage, [folder], names, "Check `text_features`.")
        shorts = [self.location.of(self._name(e, short=True)) for e in examples if e.short]
        remedy = "Store the short captions' features too, or set `short_caption_probability=0`."
        require_any(storage, shorts if short_probability else [], remedy)

    def path_of(self, entry: JsonlEntry, short: bool) -> str:
        """Return where the features of one of an entry's captions lie."""
        return self.location.of(self._name(entry, short))

    def read(self, entry: JsonlEntry, short: bool) -> dict[str, Array]:
        """Return the padded features of one of an entry's captions, and their mask."""
        path = self.path_of(entry, short)
        stored = read_npz(self.storage, path, [_FEATURES])[_FEATURES]
        if stored.ndim == 3 and len(stored) == 1:  # Saved as the encoder returned it.
            stored = stored[0]
        if stored.ndim != 2 or not stored.size:
            detail = f"`{_FEATURES}` is {list(stored.shape)}, but should be [tokens, channels]"
            raise BadSampleError(path, "wrong array shape", detail)
        features = np.zeros((self.max_length, stored.shape[1]), stored.dtype)
        features[: len(stored)] = stored[: self.max_length]
        return {"text_features": features, "text_mask": np.arange(self.max_length) < len(stored)}

    @staticmethod
    def _name(entry: JsonlEntry, short: bool) -> str:
        return f"{_stem(entry)}.{'short' if takes_short(entry, short) else 'long'}.npz"


class Latents:
    """A folder of `<image stem>.npz` files, with arrays `scale_0`, `scale_1` and so on.

    It mirrors the images' subfolders, and is checked with a few `examples`.
    """

    def __init__(self, storage: Storage, folder: str, examples: Sequence[JsonlEntry]) -> None:
        self.storage = storage
        names = [f"{_stem(entry)}.npz" for entry in examples]
        self.location = find_location(storage, [folder], names, "Check `latents`.")

    def path_of(self, entry: JsonlEntry) -> str:
        """Return where an entry's tokens lie."""
        return self.location.of(f"{_stem(entry)}.npz")

    def read(self, entry: JsonlEntry, scales: Sequence[Scale]) -> tuple[Array, ...]:
        """Return an entry's tokens, coarse to fine. They must fit the scales, if any are given."""
        path = self.path_of(entry)
        stored = read_npz(self.storage, path)
        prefix = "arr_" if "arr_0" in stored else "scale_"  # NumPy's name for unnamed arrays.
        count = sum(name.startswith(prefix) for name in stored)
        names = [f"{prefix}{number}" for number in range(len(scales) or count or 1)]
        if count != len(names) or not stored.keys() >= set(names):
            detail = f"it has {list(stored)}, but should have {names[0]} to {names[-1]}"
            raise BadSampleError(path, "wrong scales", detail)
        for name, (_, height, width) in zip(names, scales, strict=False):
            shape = stored[name].shape
            if shape[:2] != (height, width) and shape[:1] != (height * width,):
                wanted = f"[{height}, {width}, ...] or [{height * width}, ...]"
                detail = f"`{name}` is {list(shape)}, but should be {wanted}"
                raise BadSampleError(path, "wrong scales", detail)
        return tuple(stored[name] for name in names)


def _stem(entry: JsonlEntry) -> str:
    """Return the image's path without its suffix, in a form that stays below a folder."""
    return posixpath.splitext(below_any_folder(entry.image_path))[0]
