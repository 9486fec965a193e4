"""Times what `uint8` and `device_transforms` leave to the device, and prints a Markdown table.

Batches are loaded beforehand, so the host's work is no part of it. On a CPU it takes one thread.

Sent MB:   a batch's tensors as they reach the device.
Device ms: the transfer and `to_float`, for each sample, until the device has finished.
Calls:     torch operations for a batch, less those that only view a tensor.
Peak MB:   the most that `to_float` holds at once for a batch, its results included.
"""

import tempfile
import weakref
from argparse import Namespace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.__main__ import all_jobs
from benchmarks.job import Job
from benchmarks.measure import Batch, endless, tensors_in
from benchmarks.options import add_photos, parser_for, positive
from benchmarks.processes import in_fork
from benchmarks.report import Table, print_heading
from lit_data.cli.bench.timer import WAYS, seconds_to_finish

FIGURES = ("Sent MB", "Device ms", "Calls", "Peak MB")


class TensorMeter(TorchDispatchMode):
    """Counts the operations of a block, and the bytes of the tensors that they make.

    Attributes:
        calls: The operations.
        peak: The most bytes that were alive at once. A kernel's own scratch memory is not seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls, self.peak = 0, 0
        self._alive: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._alive = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.calls += not func.is_view
        for storage in _storages(result) - _storages((args, kwargs)):
            self._alive[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self._alive.values()))
        return result


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(values) if torch.is_tensor(leaf)}


def measure(job: Job, way: str, cache: Path, options: Namespace) -> tuple[str, ...]:
    """Finish a job's first batches on the device."""
    device = torch.device(options.device)
    settings = WAYS[way] | {"cache_dir": cache, "pin_memory": device.type == "cuda"}
    data = job.ours.datamodule(options.batch_size, **settings)
    batches = list(islice(endless(job.ours.loader_of(data)), options.batches))

    def milliseconds(batch: Batch) -> float:
        return 1000 * seconds_to_finish(data, batch, device) / len(batch["sample_id"])

    def metered(batch: Batch) -> TensorMeter:
        moved = move_data_to_device(batch, device)
        with TensorMeter() as meter:
            data.to_float(moved)
        return meter

    meters = list(map(metered, batches))  # Which also warms the device up.
    return (
        f"{mean(sum(tensor.nbytes for tensor in tensors_in(b)) for b in batches) / 1e6:.1f}",
        f"{mean(map(milliseconds, batches)):.2f}",
        f"{median(meter.calls for meter in meters):.0f}",
        f"{max(meter.peak for meter in meters) / 1e6:.0f}",
    )


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    jobs = {name: job for name, job in all_jobs().items() if "video" not in name}
    parser = parser_for("benchmarks.device", __doc__)
    add_photos(parser)
    parser.add_argument("--device", default="cpu", help="such as cuda")
    parser.add_argument("--batch-size", type=positive, default=4)
    parser.add_argument("--batches", type=positive, default=20)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    print_heading()
    print(f"{options.batches} batches of {options.batch_size} on {options.device}.")
    table = Table({"Job": max(map(len, options.jobs)), "Loader": max(map(len, WAYS))}, FIGURES)
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            job = jobs[name](options.photos, Path(folder))
            for way in WAYS:
                row = partial(measure, job, way, Path(folder, "cache"), options)
                table.add(name, way, *in_fork(row))


if __name__ == "__main__":
    main()
