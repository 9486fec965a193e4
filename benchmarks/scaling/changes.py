"""What a checkpoint's snapshot costs, and a resume after the data has grown by one file.

B/record:           the size of the state as JSON, for each record.
First s, Next ms:   the first `state_dict()` of a run, and those after later steps.
Same s:             from the constructor to the first batch, resumed on the same data.
Index s:            a setup after the change, which any run on the new data needs.
Resume s, Peak MB:  as Same s after that, in the middle of the pass or at 99% if that is slower, and
                    the most memory that it allocates. The mapped index is not counted.
Again s:            the same for a second change in that pass: the file is removed again. Peak MB
                    covers it.
"""

import json
import tempfile
import time
import tracemalloc
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.processes import in_fork
from benchmarks.report import Table
from benchmarks.scaling.data import FAMILIES, Family
from benchmarks.scaling.records import module_of, set_up, state_at
from lit_data import BaseDataModule

FIGURES = (
    "   Records",
    "B/record",
    "First s",
    "Next ms",
    "Same s",
    "Index s",
    "Resume s",
    "Peak MB",
    "Again s",
)
_GROWING = ("super-resolution", "webdataset", "parquet")
_STEPS = 20

Module = Callable[..., BaseDataModule]


def report(options: Namespace) -> None:
    """Print a row for each family that can grow by a file."""
    table = Table({"Family": 16}, FIGURES)
    for name in (name for name in options.families if name in _GROWING):
        count = options.records or 10 * FAMILIES[name].usual
        with tempfile.TemporaryDirectory() as folder:
            table.add(name, *in_fork(partial(_row, FAMILIES[name], Path(folder), count, options)))


def _row(family: Family, folder: Path, count: int, options: Namespace) -> list[str]:
    (folder / "data").mkdir()
    data = family.write(folder / "data", count)
    module = partial(module_of, data, folder, options)
    _, _, records = in_fork(partial(set_up, module))
    first_s, next_ms = in_fork(partial(_seconds_to_save, module))
    states = [in_fork(partial(state_at, module, share)) for share in (0.5, 0.99)]
    same_s, _ = in_fork(partial(_resume, module, states[0]))

    before = set((folder / "data").iterdir())
    data.grow()
    index_s, _, more = in_fork(partial(set_up, module))
    results = [in_fork(partial(_resume, module, state)) for state in states]
    peaks = [in_fork(partial(_peak_mb, module, state)) for state in states]
    if more <= records or not all("seen" in state["data"][0] for *_, state in results):
        raise RuntimeError("The resumed run did not notice the added data.")
    for path in set((folder / "data").iterdir()) - before:
        path.unlink()
    in_fork(partial(set_up, module))
    again_s, _ = in_fork(partial(_resume, module, results[0][1]))
    peaks.append(in_fork(partial(_peak_mb, module, results[0][1])))

    size = len(json.dumps(states[0])) / records
    resume_s, peak_mb = max(seconds for seconds, _ in results), max(peaks)
    row = [f"{records:,}", f"{size:.2f}", f"{first_s:.2f}", f"{next_ms:.2f}", f"{same_s:.2f}"]
    return [*row, f"{index_s:.1f}", f"{resume_s:.2f}", f"{peak_mb:.0f}", f"{again_s:.2f}"]


def _seconds_to_save(module: Module) -> tuple[float, float]:
    data, seconds = module(), []
    for _ in islice(data.train_dataloader(), _STEPS):
        started = time.perf_counter()
        data.state_dict()
        seconds.append(time.perf_counter() - started)
    return seconds[0], 1000 * median(seconds[1:])


def _resume(module: Module, state: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    """Return the seconds up to the first batch, and the state then."""
    started = time.perf_counter()
    data = module()
    data.load_state_dict(state)
    batches = iter(data.train_dataloader())
    next(batches)
    return time.perf_counter() - started, data.state_dict()


def _peak_mb(module: Module, state: dict[str, Any]) -> float:
    """Trace what Python and NumPy allocate. That is slow, so it is a run of its own."""
    tracemalloc.start()
    _resume(module, state)
    return tracemalloc.get_traced_memory()[1] / 1e6
