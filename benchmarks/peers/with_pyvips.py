"""pyvips: one sequential pipeline from the file to the resized square."""

from collections.abc import Iterable
from pathlib import Path

import pyvips
from torch import Tensor

from benchmarks.measure import Batch
from benchmarks.peers import common
from benchmarks.workloads.catalog import Task


def images(task: Task) -> Iterable[Batch]:
    """Read loose files."""
    pyvips.cache_set_max(0)  # Its cache of operations would keep decoded images.

    def read(path: Path) -> Tensor:
        image = pyvips.Image.new_from_file(str(path), access="sequential")
        side = min(image.width, image.height)
        square = image.crop((image.width - side) // 2, (image.height - side) // 2, side, side)
        return common.as_tensor(square.resize(task.work.side / side, kernel="linear").numpy())

    return common.file_loader(task, read)
