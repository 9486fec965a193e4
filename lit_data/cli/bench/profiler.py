"""Finding out where loading spends its time, with timers around the functions of each stage.

The timers are put in place only for the length of `time_by_place`, so no run pays for them.
"""

import inspect
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple

from PIL.ImageFile import ImageFile

from lit_data.loading.batches import BatchDataset

READING, DECODING, RESIZING = "reading", "decoding", "resizing and augmenting"
TRANSFORM, COLLATING = "your transform", "normalising and collating"
OTHER = "planning and handing over"

ADVICE = {
    READING: "Copy the data to a local disk, pack small files into shards, or add workers: "
    "more than there are cores help while they wait for a network.",
    DECODING: "Store images and videos no larger than you train on, try `loader.pixel_cache` or "
    "`loader.reduced_jpeg`, or add workers.",
    RESIZING: "Lower the sizes, switch off fields that the model does not use, "
    "add workers, or on a GPU try `loader.device_transforms`.",
    TRANSFORM: "Make it cheaper, or move it to the device in `on_after_batch_transfer`.",
    COLLATING: "Set `loader.uint8`, which leaves normalising to the device.",
    OTHER: "Raise `batch_size`; the samples themselves cost little.",
}
"""What a user can do about each stage."""


class CodePlace(NamedTuple):
    """A stage of loading, and the function that runs in it. Only some stages name functions."""

    stage: str
    function: str = ""


_TIMED_METHODS: dict[object, CodePlace] = {
    BatchDataset.load: CodePlace(RESIZING),  # What a dataset does beside reading and decoding.
    BatchDataset.finish: CodePlace(RESIZING),
    BatchDataset.apply_transform: CodePlace(TRANSFORM),
    BatchDataset.collate: CodePlace(COLLATING),
    ImageFile.load: CodePlace(DECODING),  # For a user's dataset that calls Pillow itself.
}
# Every public function and method of these is timed. The first match counts.
_TIMED_PACKAGES = {
    "lit_data.readers.images": DECODING,
    "lit_data.readers.video": DECODING,
    "lit_data.readers": READING,
    "lit_data.storage.packed": None,  # Look-ups in memory, which every stage makes.
    "lit_data.storage": READING,
    "lit_data.transforms": RESIZING,
    "lit_data.views": RESIZING,
}


@contextmanager
def time_by_place() -> Iterator[dict[CodePlace, float]]:
    """Count the seconds that loading in this process spends in each place during a block."""
    clock = _Clock()
    with ExitStack() as undo:
        for owner, name, function in list(_functions()):
            if place := _place_of(function):
                setattr(owner, name, clock.timed(function, place))
                undo.callback(setattr, owner, name, function)
        clock.charge()
        clock.seconds.clear()
        yield clock.seconds
        clock.charge()


class _Clock:
    """Adds up the seconds by place, across threads and without counting any twice.

    A loader's threads run one at a time, so the time goes to the thread that last entered or left
    a timed function. Once that thread is in none, the time goes to another that still is, such as
    one whose read waits for a server.
    """

    def __init__(self) -> None:
        self.seconds: dict[CodePlace, float] = defaultdict(float)
        self._current: dict[int, CodePlace] = {}  # By thread, the latest last.
        self._since, self._lock = time.perf_counter(), threading.Lock()

    def charge(self) -> None:
        now, place = time.perf_counter(), next(reversed(self._current.values()), CodePlace(OTHER))
        self.seconds[place] += now - self._since
        self._since = now

    def timed(self, function: Callable[..., Any], place: CodePlace) -> Callable[..., Any]:
        @wraps(function)
        def with_timer(*arguments: Any, **keywords: Any) -> Any:
            outer = self._current.get(thread := threading.get_ident())
            if outer and _includes(outer, place):
                return function(*arguments, **keywords)
            self._move(thread, place)
            try:
                return function(*arguments, **keywords)
            finally:
                self._move(thread, outer)

        return with_timer

    def _move(self, thread: int, place: CodePlace | None) -> None:
        with self._lock:
            self.charge()
            self._current.pop(thread, None)
            if place:
                self._current[thread] = place


def _includes(outer: CodePlace, inner: CodePlace) -> bool:
    """Tell whether a timed function's time goes to its timed caller, and not to itself."""
    if outer.stage == inner.stage:
        return bool(outer.function) or not inner.function
    return outer.stage in (READING, TRANSFORM, COLLATING)


def _functions() -> Iterator[tuple[object, str, Callable[..., Any]]]:
    """Yield each module or class of the library that holds a function, with its name there."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("lit_data.")]
    values = (value for module in modules for value in vars(module).values())
    classes = {value for value in values if isinstance(value, type)}
    for owner in (*modules, *classes | {ImageFile}):
        yield from ((owner, k, v) for k, v in vars(owner).items() if inspect.isfunction(v))


def _place_of(function: Callable[..., Any]) -> CodePlace | None:
    module, name = function.__module__ or "", function.__name__
    stage = next((s for package, s in _TIMED_PACKAGES.items() if module.startswith(package)), None)
    if stage is None or not name[0].isalpha():
        return _TIMED_METHODS.get(function)
    if module.startswith("lit_data.readers.video"):
        return CodePlace(stage, "video")
    return CodePlace(stage, "" if stage == READING or module.startswith("lit_data.views") else name)
