"""Finding out where loading spends its time, by looking at the stack again and again."""

import gc
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

from lit_data.storage import overlap, remote

_INTERVAL = 0.001
_DECODING_THREAD = "lit_data-decode"
_BATCH_DATASET = "lit_data.loading.batch_dataset"
_OVERLAP = overlap.__name__
_ITEMISED = ("decoding", "resizing and augmenting")
_PIXEL_WORK = ("lit_data.transforms", "lit_data.views")
_READING = (
    "lit_data.storage",
    *(f"lit_data.readers.{name}" for name in ("tar", "parquet", "jsonl", "hdf5", "coco")),
)

ADVICE = {
    "reading": "Copy the data to a local disk, pack small files into shards, or add workers: "
    "more than there are cores help while they wait for a network.",
    "decoding": "Store images and videos no larger than you train on, try `loader.reduced_jpeg`, "
    "or add workers.",
    "resizing and augmenting": "Lower the sizes, switch off fields that the model does not use, "
    "add workers, or on a GPU try `loader.device_transforms`.",
    "your transform": "Make it cheaper, or move it to the device in `on_after_batch_transfer`.",
    "normalising and collating": "Set `loader.uint8`, which leaves normalising to the device.",
    "planning and handing over": "Raise `batch_size`; the samples themselves cost little.",
}
"""What a user can do about each phase."""


class CodePlace(NamedTuple):
    """A phase of loading, and the function that is at work in it."""

    phase: str
    function: str


class _Call(NamedTuple):
    module: str
    function: str


@contextmanager
def time_by_place() -> Iterator[dict[CodePlace, float]]:
    """Count the seconds that this thread spends in each place during a block.

    Timers would have to be threaded through every family, and would miss a user's own.
    """
    seconds: dict[CodePlace, float] = defaultdict(float)
    watched, done = threading.get_ident(), threading.Event()

    def watch() -> None:
        last = time.perf_counter()
        while not done.wait(_INTERVAL):
            place, now = place_of(watched), time.perf_counter()
            seconds[place] += now - last  # Native code may have held up this look.
            last = now

    watcher, usual = threading.Thread(target=watch, daemon=True), sys.getswitchinterval()
    # Else Python code would keep the watcher waiting until the next native call, and blame that.
    sys.setswitchinterval(_INTERVAL / 20)
    watcher.start()
    try:
        yield seconds
    finally:
        done.set()
        watcher.join()
        sys.setswitchinterval(usual)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Hold off the garbage collector, as Python 3.11 may start it in the middle of `f_back`.

    Its finalizers let the watched thread run and free the frame being read, which is a crash.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collecting()
def _stack(thread: int) -> list[_Call]:
    """Return a thread's calls from the outermost, going on into a decoder that it waits for."""
    frames = sys._current_frames()

    def stacks_of(name: str) -> Iterator[list[_Call]]:
        named = (each.ident for each in threading.enumerate() if each.name == name)
        return (_calls(frames[each]) for each in named if each in frames)

    # While this thread waits for a server, another may be decoding a later sample.
    running = next(filter(_is_loading, stacks_of(overlap.THREAD_NAME)), None)
    own = running or (_calls(frames[thread]) if thread in frames else [])
    return [*own, *(call for stack in stacks_of(_DECODING_THREAD) for call in stack)]


def _is_loading(stack: list[_Call]) -> bool:
    waits = (call.module == remote.__name__ or call == (_OVERLAP, "waiting") for call in stack)
    return (_BATCH_DATASET, "_load") in stack and not any(waits)


def _calls(innermost: FrameType) -> list[_Call]:
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    return [_Call(f.f_globals.get("__name__", ""), f.f_code.co_name) for f in reversed(frames)]


def place_of(thread: int) -> CodePlace:
    """Name the innermost phase that a thread has entered, and the call that entered it."""
    place = CodePlace("planning and handing over", "")
    for call in _stack(thread):
        phase = _phase_of(call, place.phase)
        if phase != place.phase or not place.function:
            place = CodePlace(phase, _name_of(call) if phase in _ITEMISED else "")
    return place


def _name_of(call: _Call) -> str:
    """Name a call if that tells users something: a public decoder or transform."""
    if call.module.startswith("lit_data.readers.video"):
        return "video"
    is_ours = call.module.startswith(("lit_data.transforms", "lit_data.readers"))
    return call.function if is_ours and call.function[0].isalpha() else ""


def _phase_of(call: _Call, outer: str) -> str:
    if outer in ("your transform", "normalising and collating"):
        return outer
    if call == (_BATCH_DATASET, "_transformed"):
        return "your transform"
    if call == (_BATCH_DATASET, "collate"):
        return "normalising and collating"
    if call.module == _OVERLAP:  # It carries every load, and waits only for those that are remote.
        return "reading" if call.function == "_wait_for" else outer
    if call.module.startswith(_READING):
        return "reading"
    if call.module.startswith("lit_data.readers") or call.module == "PIL.ImageFile":
        return "decoding" if outer != "reading" else outer
    if call.module.startswith(_PIXEL_WORK) or call == (_BATCH_DATASET, "_load"):
        return "resizing and augmenting"
    return outer
