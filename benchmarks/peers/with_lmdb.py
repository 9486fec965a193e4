"""Patches as BasicSR reads them: from overlapping, lightly compressed PNG tiles in an LMDB."""

import random
from collections.abc import Iterable
from functools import cache, partial
from itertools import product
from pathlib import Path

import cv2
import lmdb
import numpy as np

from benchmarks.baselines.super_resolution import degrade_at_random
from benchmarks.inputs import PAIR_SCALE
from benchmarks.measure import Batch
from benchmarks.peers import common
from benchmarks.workloads.catalog import Task

_TILE, _STEP = 480, 240
_SCALES = {"high": 1, "low": PAIR_SCALE}


def patches(task: Task) -> Iterable[Batch]:
    """Cut a patch from a tile, and read or make its low-quality copy."""
    work, folder = task.work, common.own_copy(task, "lmdb", partial(_write, task))
    captions = (folder / "captions.txt").read_text().splitlines()
    database = cache(partial(lmdb.open, str(folder), readonly=True, lock=False, readahead=False))

    def load(number: int) -> common.Sample:
        top, left = (random.randrange(0, _TILE - work.side + 1, PAIR_SCALE) for _ in range(2))
        mirrored = random.random() < 0.5

        def patch(kind: str) -> np.ndarray:
            with database().begin(buffers=True) as reading:
                tile = common.decode(reading.get(f"{kind}/{number}".encode()))
            cut = _cut(tile, top, left, work.side, _SCALES[kind])
            return cv2.flip(cut, 1) if mirrored else cut

        high = patch("high")
        low = degrade_at_random(high) if work.degraded else common.as_tensor(patch("low"))
        return {"image": common.as_tensor(high), "low_quality": low, "caption": captions[number]}

    return common.loader_of(range(len(captions)), load, work)


def _write(task: Task, folder: Path) -> None:
    captions = []
    with lmdb.open(str(folder), map_size=2**36) as database, database.begin(write=True) as writing:
        for path, caption in common.files_in(task.data / "high", "png"):
            pair = {kind: cv2.imread(task.data / kind / path.name) for kind in _SCALES}
            starts = ([*range(0, n - _TILE, _STEP), n - _TILE] for n in pair["high"].shape[:2])
            for top, left in product(*starts):
                for kind, scale in _SCALES.items():
                    tile = _cut(pair[kind], top, left, _TILE, scale)
                    _, png = cv2.imencode(".png", tile, [cv2.IMWRITE_PNG_COMPRESSION, 1])
                    writing.put(f"{kind}/{len(captions)}".encode(), png.tobytes())
                captions.append(caption)
    (folder / "captions.txt").write_text("\n".join(captions))


def _cut(image: np.ndarray, top: int, left: int, side: int, scale: int) -> np.ndarray:
    """Cut a square from an image that is `scale` times smaller than the place is given for."""
    return image[top // scale :, left // scale :][: side // scale, : side // scale]
