"""Signatures: a few numbers of what an encoder was given, which rounding hardly changes.

Options can be compared by name, but code cannot. So a store is checked by making some of its
samples again, and comparing their signatures with the stored ones.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from torch import Tensor

from lit_data.arrays import Array
from lit_data.credentials import without_secrets, without_spaces_in_secrets
from lit_data.datasets.base import Sample
from lit_data.datasets.layout import BatchLayout
from lit_data.plans.seeding import keyed_integers
from lit_data.storage.stamps import stamp_of

# Stores hold what these decide.
_POINTS, _STRIPS, _IN_A_STRIP = 48, 16, 64
_FOLDERS = re.compile(r"\A.*[/\\](?=[^/\\]*\.\w{2,5}\Z)")

# In levels, of which a field's greatest value has 255.
_POINT_TOLERANCE, _STRIP_TOLERANCE = 4.0, 1.5


class _Sampled(msgspec.Struct, array_like=True, gc=False):
    """An image, a mask or floats: a stamp of its form, and float16 `levels` of one `unit`."""

    form: int
    unit: float
    levels: bytes

    def is_near(self, other: "_Sampled") -> bool:
        if self.form != other.form:
            return False
        own, others = (np.frombuffer(e.levels, "<f2") * np.float64(e.unit) for e in (self, other))
        gaps = abs(own - others) / self.unit
        points, strips = gaps[:_POINTS], gaps[_POINTS:]
        return bool(points.mean() <= _POINT_TOLERANCE and (strips <= _STRIP_TOLERANCE).all())


_DECODER = msgspec.msgpack.Decoder(dict[str, int | _Sampled])


def signature_of(sample: Sample, layout: BatchLayout, key: int) -> bytes:
    """Sign each field of a finished sample. `key` decides which of its pixels are looked at."""
    parts: dict[str, int | _Sampled] = {}
    for name, value in flattened(sample):
        array = _as_array(value)
        if array is None or not array.size or not _may_be_rounded(array):
            parts[name] = stamp_of_value(value if array is None else array)
            continue
        scaling = layout.pixels.get(name) if array.dtype == np.uint8 else None
        form = *array.shape, *map(float, (*scaling.mean, *scaling.std) if scaling else ())
        parts[name] = _sampled(array, stamp_of(ascii(form).encode()), key)
    return msgspec.msgpack.encode(parts)


def differing_fields(stored: bytes, present: bytes) -> list[str]:
    """Name the fields that are not alike, among those that two signatures both have."""

    def is_alike(old: int | _Sampled, new: int | _Sampled) -> bool:
        both = isinstance(old, _Sampled) and isinstance(new, _Sampled)
        return old == new or (both and old.is_near(new))  # type: ignore[union-attr, arg-type]

    now = _DECODER.decode(present)
    return [n for n, old in _DECODER.decode(stored).items() if not is_alike(old, now.get(n, old))]


def stamp_of_value(value: Any) -> int:
    """Hash a field's value exactly. Of an object that is not plain, only its type counts."""
    if isinstance(value, str | np.generic):
        value = masked(value if isinstance(value, str) else value.item())
    elif not isinstance(value, float) and (array := _as_array(value)) is not None:
        value = array.dtype.str, array.shape, stamp_of(array.tobytes())
    elif isinstance(value, Mapping):
        value = [(str(name), stamp_of_value(item)) for name, item in value.items()]
    elif isinstance(value, list | tuple):
        value = list(map(stamp_of_value, value))
    elif not isinstance(value, bytes | int | float | None):
        value = type(value).__name__
    return stamp_of(ascii(value).encode())


def masked(value: Any) -> Any:
    """Hide the secrets of URLs, which a kept column may hold."""
    if isinstance(value, list):
        return list(map(masked, value))
    is_url = isinstance(value, str) and "://" in value
    return without_secrets(without_spaces_in_secrets(value)) if is_url else value


def flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each field, and each item of a dictionary or a tuple under a name of its own.

    A file's path comes without its folders, as the data may be moved.
    """
    for name, value in fields.items():
        if isinstance(value, dict | tuple):
            items: Any = value if isinstance(value, dict) else dict(enumerate(value))
            yield from flattened(items, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _FOLDERS.sub("", value) if isinstance(value, str) else value


def _as_array(value: Any) -> Array | None:
    if isinstance(value, Tensor):
        is_narrow = value.is_floating_point() and value.itemsize <= 2  # NumPy lacks most of those.
        return np.asarray((value.float() if is_narrow else value).numpy(force=True))
    if isinstance(value, np.floating | float):
        return np.array(value, np.float64)
    return value if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else None


def _may_be_rounded(array: Array) -> bool:
    return array.dtype.kind in "bf" or array.dtype == np.uint8


def _sampled(array: Array, form: int, key: int) -> _Sampled:
    """Take some single values, and the means of more from each strip of the flattened array."""
    values: Array = array.reshape(-1)
    if array.size > _POINTS:
        values = values.take(_places_in(array.size) + key % array.size, mode="wrap")
    unit = 1.0
    if array.dtype != np.uint8:
        values = np.where(np.isfinite(values), values, 0).astype(np.float64)
        unit = float(abs(values).max()) / 255 or 1.0
        values /= unit
    if array.size > _POINTS:
        strips = values.reshape(_STRIPS, _IN_A_STRIP)
        points, means = strips[:, : _POINTS // _STRIPS], strips.sum(axis=1) / _IN_A_STRIP
        values = np.concatenate([points.reshape(-1), means])
    return _Sampled(form, unit, values.astype("<f2").tobytes())


@lru_cache(maxsize=256)
def _places_in(size: int) -> Array:
    within = keyed_integers(_STRIPS * _IN_A_STRIP, "signature") / 2.0**64
    return ((np.arange(len(within)) // _IN_A_STRIP + within) * size / _STRIPS).astype(np.int64)
