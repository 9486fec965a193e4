"""What the pixel cache holds of images, maps and clips. Without a cache, each is simply made.

An image has an entry for its size, so that a file need not be read to plan its crops. Its pixels
are kept after the last step that is the same at every visit.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from lit_data.arrays import Array, LazyImage, Size, SourceImage, pixels_of, size_of
from lit_data.errors import Ambiguities, LitDataError, note_ambiguity
from lit_data.readers.video.timeline import Clip, Timeline
from lit_data.storage.files import Blob
from lit_data.storage.pixel_cache import Entry, EntryKey, PixelCache, current_cache, uncached

T = TypeVar("T")

Choose = Callable[[Timeline], Array]
"""Returns the numbers of the frames to read."""

Fit = Callable[[Array], Array]
Read = Callable[[Choose, Fit], Clip]
Notes = list[tuple[str, str]]

_TOO_FEW_PIXELS = 32 * 32  # Such an image is decoded as fast as an entry is read.
_NOTHING = np.empty(0, np.uint8)

# All of a video's frames are decoded only if the run's clips would cost about as much.
_FRAMES_DECODED_FOR_ONE_SHOWN, _MOST_PASSES, _LARGEST_VIDEO = 4, 16, 2**28


class CachedImage(LazyImage):
    """An image whose pixels come from a cache if they can, and go there if not."""

    def __init__(
        self, cache: PixelCache, key: EntryKey, size: Size, reopen: Callable[[], SourceImage]
    ) -> None:
        self.shape, self._cache, self._key, self._reopen = (*size, 3), cache, key, reopen
        self._original: SourceImage | None = None

    def decode(self) -> Array:
        """Return all its pixels."""
        return self.rows(0, self.shape[0])

    def rows(self, start: int, stop: int) -> Array:
        """Return some of its rows, and read hardly any others."""
        if self.decoded is not None:
            return self.decoded[start:stop]
        if entry := self._cache.get(key := self._key.then("whole"), start, stop):
            return entry.rows
        self._cache.put(key, whole := self._from_file())
        self.decoded = whole
        return whole[start:stop]

    def made(self, make: Callable[[Array], Array], *how: object) -> Array:
        """Return what a function makes of its pixels. `how` is all that the result depends on."""
        if entry := self._cache.get(key := self._key.then(*how)):
            return entry.rows
        self._cache.put(key, result := make(self._from_file()))
        return result

    def _from_file(self) -> Array:
        if self._original is None:
            self._original = self._reopen()
        return pixels_of(self._original)


def cached_image(blob: Blob, open_image: Callable[[], SourceImage], *how: object) -> SourceImage:
    """Return what a function opens of a file. `how` is all else that the result depends on."""
    if (pixels := current_cache()) is None:
        return open_image()
    if entry := pixels.get(key := EntryKey.of(blob, *how)):
        (height, width), notes = entry.facts
        _repeat(blob, notes)
        return CachedImage(pixels, key, (height, width), open_image)
    image, notes = _noting(blob, open_image)
    height, width = size = size_of(image)
    if height * width <= _TOO_FEW_PIXELS:
        return image
    pixels.put(key, _NOTHING, [size, notes])
    return CachedImage(pixels, key, size, lambda: image)


def cached_array(blob: Blob, make: Callable[[], Array], *how: object) -> Array:
    """Return what a function makes of a file. `how` is all else that the result depends on."""
    if (pixels := current_cache()) is None:
        return make()
    if entry := pixels.get(key := EntryKey.of(blob, *how)):
        _repeat(blob, entry.facts)
        return entry.rows
    with uncached():
        array, notes = _noting(blob, make)
    pixels.put(key, array, notes)
    return array


def cached_clip(
    blob: Blob,
    read: Read,
    choose: Choose,
    fit: Fit,
    size: Size,
    *how: object,
    is_fixed: bool,
) -> Clip:
    """Return a clip, from the cached frames of its video if they hold it.

    Args:
        blob: The video.
        read: Decodes a clip, given a `choose` and a `fit`.
        choose: Returns the same numbers at each call.
        fit: Resizes a frame.
        size: The height and width that it gives.
        *how: All else that its result depends on.
        is_fixed: Whether every visit takes this clip. If not, a short video is kept whole.
    """
    if (pixels := current_cache()) is None:
        return read(choose, fit)
    key = EntryKey.of(blob, size, is_fixed, *how)
    if known := pixels.get(key):
        if known.facts is None:
            return read(choose, fit)
        if clip := _stored_clip(blob, pixels, key, known, choose, is_fixed):
            return clip
    if is_fixed:
        clip, notes = _noting(blob, lambda: read(choose, fit))
        _store_clip(pixels, key, key.then(clip.numbers.tolist()), clip, notes)
        return clip
    return _clip_of_whole(blob, pixels, key, read, choose, fit, 3 * size[0] * size[1])


def _clip_of_whole(
    blob: Blob,
    pixels: PixelCache,
    key: EntryKey,
    read: Read,
    choose: Choose,
    fit: Fit,
    frame_size: int,
) -> Clip:
    """Read a clip. If its video is short, read and store all the frames."""
    widened, sizes = list[Timeline](), set[Size]()
    passes = min(pixels.passes if pixels.passes > 1 else _MOST_PASSES, _MOST_PASSES)

    def choose_all(timeline: Timeline) -> Array:
        numbers, count = choose(timeline), timeline.frame_count
        is_short = count <= len(numbers) * passes * _FRAMES_DECODED_FOR_ONE_SHOWN
        if not (is_short and count * frame_size <= _LARGEST_VIDEO and numbers.max() < count):
            return numbers
        if not pixels.has_room(count * frame_size):
            return numbers
        widened.append(timeline)
        return np.arange(count)

    def fit_and_measure(frame: Array) -> Array:
        sizes.add(size_of(frame))
        return fit(frame)

    try:
        whole, notes = _noting(blob, lambda: read(choose_all, fit_and_measure))
    except LitDataError:
        if not widened:
            raise
    else:
        if not widened:
            return whole
        if len(widened) == len(sizes) == 1 and widened[0] is whole.timeline and whole.has_true_keys:
            _store_clip(pixels, key, key.then("whole"), whole, notes)
            numbers = np.asarray(choose(whole.timeline), np.int64)
            return whole._replace(frames=whole.frames[numbers], numbers=numbers)
    # Its clips differ from the whole, as when only some frames are damaged. Do not try again.
    pixels.put(key, _NOTHING)
    return read(choose, fit)


def _store_clip(pixels: PixelCache, key: EntryKey, own: EntryKey, clip: Clip, notes: Notes) -> None:
    """Store a video's timeline, and apart from that some frames."""
    count, rate, times = clip.timeline
    pixels.put(own, clip.frames, [clip.source_size, clip.stored_size, count, notes])
    pixels.put(key, _NOTHING if times is None else times, [int(count), float(rate)])


def _stored_clip(
    blob: Blob, pixels: PixelCache, key: EntryKey, known: Entry, choose: Choose, is_fixed: bool
) -> Clip | None:
    timeline = Timeline(known.facts[0], known.facts[1], known.rows if len(known.rows) else None)
    numbers = np.asarray(choose(timeline), np.int64)
    if is_fixed:
        entries = [pixels.get(key.then(numbers.tolist()))]
    else:
        whole = key.then("whole")
        entries = [
            pixels.get(whole, n, n + 1) if n < timeline.frame_count else None
            for n in numbers.tolist()
        ]
    found = list(filter(None, entries))
    if len(found) < len(entries) or found[0].facts[2] != timeline.frame_count:
        return None
    source_size, stored_size, _, notes = found[0].facts
    _repeat(blob, notes)
    frames = np.concatenate([entry.rows for entry in found])
    return Clip(frames, numbers, timeline, tuple(source_size), tuple(stored_size))


def _noting(blob: Blob, make: Callable[[], T]) -> tuple[T, Notes]:
    """Also return what is ambiguous about a file, which a run that never reads it must be told."""
    with (noted := Ambiguities()).collecting():
        result = make()
    _repeat(blob, notes := [each[1:] for each in noted.take()])
    return result, notes


def _repeat(blob: Blob, notes: Notes) -> None:
    for reason, advice in notes:
        note_ambiguity(blob.name, reason, advice)
