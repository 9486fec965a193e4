"""Setup, steps and memory at the usual number of records and at ten times that.

Cold s, Peak MB:    a setup with an empty cache, and the most memory that it adds to the process.
Warm s:             a setup with the index cached.
First s:            from the constructor to the very first batch, which lists the tars it reads.
Listing s:          what `lit-data index` adds to a setup: listing the members of all other tars.
Start s, Resume s:  to the first batch after that, at the start of a pass and at 99%.
Step ms, CPU ms:    the time between batches, and the CPU time of all processes for each.
Main MB, Worker MB: what the main process has added by then, and a worker's own memory.
Grown s:            a setup after one frame or shard was added.
"""

import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measure import measure
from benchmarks.processes import in_fork, own_mb
from benchmarks.report import Table
from benchmarks.scaling.data import FAMILIES, Data, Family
from benchmarks.versions import loader_options
from lit_data import BaseDataModule
from lit_data.parallel import run_jobs

FIGURES = (
    "   Records",
    "Cold s",
    "Peak MB",
    "Warm s",
    "First s",
    "Listing s",
    "Start s",
    "Resume s",
    "Step ms",
    "CPU ms",
    "Main MB",
    "Worker MB",
    "Grown s",
)
_RESUMED_AT = 0.99


def report(options: Namespace) -> None:
    """Print two rows for each family."""
    table = Table({"Family": 16}, FIGURES)
    for name in options.families:
        usual = options.records or FAMILIES[name].usual
        for count in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder:
                row = in_fork(partial(_row, FAMILIES[name], Path(folder), count, options))
            table.add(name, *row)


def module_of(data: Data, folder: Path, options: Namespace, **loader: Any) -> BaseDataModule:
    """Return the DataModule that is measured."""
    return data.module(
        batch_size=options.batch_size,
        num_workers=options.workers,
        loader=loader_options(cache_dir=folder / "cache", on_error="raise", **loader),
    )


def _row(family: Family, folder: Path, count: int, options: Namespace) -> list[str]:
    (folder / "data").mkdir()
    data = family.write(folder / "data", count)
    module = partial(module_of, data, folder, options)

    def typical(timed: Callable[[], float]) -> float:
        return median(in_fork(timed) for _ in range(options.rounds))

    cold_s, peak_mb, records = in_fork(partial(set_up, module))
    warm_s = typical(lambda: set_up(module)[0])
    first_s = in_fork(partial(_seconds_to_first_batch, module, None))
    listing_s = in_fork(partial(_seconds_to_list_tars, module))
    start_s = typical(partial(_seconds_to_first_batch, module, None))
    state = in_fork(partial(state_at, module, _RESUMED_AT))
    resume_s = typical(partial(_seconds_to_first_batch, module, state))
    steps = in_fork(partial(_steps, module, options))
    row = [f"{records:,}", f"{cold_s:.2f}", f"{peak_mb:.0f}", f"{warm_s:.2f}"]
    row += [f"{seconds:.2f}" for seconds in (first_s, listing_s, start_s, resume_s)] + steps
    if not data.grow:
        return [*row, ""]
    data.grow()
    grown_s, _, more_records = in_fork(partial(set_up, module))
    if more_records <= records:
        raise RuntimeError("The setup did not notice the added data.")
    return [*row, f"{grown_s:.2f}"]


def set_up(module: Callable[..., BaseDataModule]) -> tuple[float, float, int]:
    """Return a setup's seconds and added peak memory, and the number of records."""
    resident, started = own_mb("VmRSS"), time.perf_counter()
    data = module()
    data.setup("fit")
    return time.perf_counter() - started, own_mb("VmHWM") - resident, len(data.dataset("train"))


def _seconds_to_first_batch(module: Callable[..., BaseDataModule], state: Any) -> float:
    started = time.perf_counter()
    data = module()
    if state:
        data.load_state_dict(state)
    batches = iter(data.train_dataloader())
    next(batches)
    return time.perf_counter() - started


def _seconds_to_list_tars(module: Callable[..., BaseDataModule]) -> float:
    data = module()
    jobs, started = data.dataset("train").indexing_jobs(), time.perf_counter()
    workers = min(data.num_workers, len(jobs))
    run_jobs("Listing", jobs, workers, data.loader.multiprocessing_context)
    return time.perf_counter() - started


def state_at(module: Callable[..., BaseDataModule], share: float) -> dict[str, Any]:
    """Reach some share of the first pass, by asking for one of many epochs of one step."""
    steps = len(module().train_dataloader())
    loader = module(steps_per_epoch=1).train_dataloader()
    loader.sampler.set_epoch(int(share * steps))
    list(loader)
    return loader.state_dict()


def _steps(module: Callable[..., BaseDataModule], options: Namespace) -> list[str]:
    before = own_mb("RssAnon")
    loader = module().train_dataloader()
    turn = measure(lambda: loader, options.workers, options.seconds)
    return [
        f"{1000 * options.batch_size / turn.rate:.1f}",
        f"{options.batch_size * turn.cpu_ms:.1f}",
        f"{own_mb('RssAnon') - before:.0f}",
        f"{turn.worker_mb:.0f}",
    ]
