"""Memory and open files over a long run of ten epochs, after a tenth, half and all of it."""

import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.measure import consume, endless
from benchmarks.processes import in_fork, own_mb, worker_mb
from benchmarks.report import Table
from benchmarks.scaling.data import FAMILIES, Family
from benchmarks.scaling.records import module_of

_EPOCHS = 10
_READ_AFTER = (1, 5, 10)


def report(options: Namespace) -> None:
    """Print a row for each family."""
    epoch = max(1, options.batches // _EPOCHS)
    places = " / ".join(f"{epoch * epochs:,}" for epochs in _READ_AFTER)
    table = Table(
        {"Family": 16}, (f"Main MB after {places}", "Largest worker's MB", "All open files")
    )
    for name in options.families:
        with tempfile.TemporaryDirectory() as folder:
            table.add(name, *in_fork(partial(_row, FAMILIES[name], Path(folder), epoch, options)))


def _row(family: Family, folder: Path, epoch: int, options: Namespace) -> list[str]:
    (folder / "data").mkdir()
    data = family.write(folder / "data", options.records or family.usual)
    before, readings = own_mb("RssAnon"), []
    batches = endless(module_of(data, folder, options, steps_per_epoch=epoch).train_dataloader())
    for epochs in range(1, _EPOCHS + 1):
        consume(batches, epoch)
        if epochs in _READ_AFTER:
            worker = worker_mb()  # First, as reading it grows this process's heap once.
            main = own_mb("RssAnon") - before
            readings.append((f"{main:.1f}", f"{worker:.1f}", f"{_open_files()}"))
    return [" / ".join(column) for column in zip(*readings, strict=True)]


def _open_files() -> int:
    own = psutil.Process()
    return sum(process.num_fds() for process in (own, *own.children()))
