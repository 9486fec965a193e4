"""Trains the built-in model in each mode, and prints a Markdown table of samples a second.

The model costs next to nothing, so this is the most that a loader and a Trainer can feed a device.
Each figure is the rounds' median, least and greatest. Start-up is not timed.
"""

import gc
import logging
import tempfile
import time
import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from benchmarks.__main__ import all_jobs
from benchmarks.job import Job
from benchmarks.measure import Batch
from benchmarks.options import add_photos, add_rounds, parser_for, positive
from benchmarks.processes import in_fork
from benchmarks.report import Table, print_heading
from lit_data import TinyAutoencoder
from lit_data.cli.bench.timer import WAYS

_WARM_UP_ROUNDS = 6  # Of a batch from each worker. Pinned memory is slow to allocate at first.
_QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


class Stopwatch(Callback):
    """Times whole rounds of the workers after a warm-up, and then stops the Trainer.

    Attributes:
        rate: Samples a second, until the device had finished with them.
    """

    def __init__(self, workers: int, seconds: float) -> None:
        self.workers, self.seconds = workers, seconds
        self.rate, self._samples, self._started = 0.0, 0, 0.0

    def on_train_batch_end(self, trainer: Trainer, _: Any, __: Any, batch: Batch, ___: int) -> None:
        """Count a batch."""
        self._samples += len(batch["sample_id"])
        rounds, rest = divmod(trainer.global_step, self.workers)
        if rest or rounds < _WARM_UP_ROUNDS:
            return
        if rounds == _WARM_UP_ROUNDS:
            self._samples, self._started = 0, _time_when_idle(trainer)
        elif time.perf_counter() - self._started >= self.seconds:
            self.rate = self._samples / (_time_when_idle(trainer) - self._started)
            trainer.should_stop = True


def _time_when_idle(trainer: Trainer) -> float:
    if (device := trainer.strategy.root_device).type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def measure(job: Job, workers: int, cache: Path, options: Namespace) -> list[str]:
    """Train in each mode in turn, round after round."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    rates: dict[str, list[float]] = {way: [] for way in WAYS}
    for way in list(WAYS) * options.rounds:
        settings = WAYS[way] | {"cache_dir": cache, "steps_per_epoch": 10**9}
        watch = Stopwatch(workers, options.seconds)
        Trainer(
            accelerator=options.accelerator,
            devices=1,
            precision=options.precision,
            callbacks=watch,
            max_epochs=1,
            limit_val_batches=0,
            **dict.fromkeys(_QUIET, False),
        ).fit(TinyAutoencoder(), job.ours.datamodule(options.batch_size, workers, **settings))
        rates[way].append(watch.rate)
        gc.collect()  # Ends the workers.
    return [f"{median(own):.0f} ({min(own):.0f} to {max(own):.0f})" for own in rates.values()]


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    jobs = {name: job for name, job in all_jobs().items() if name != "region-panoptic"}
    parser = parser_for("benchmarks.training", __doc__)
    add_photos(parser)
    add_rounds(parser)
    parser.add_argument("--accelerator", default="auto", help="the Trainer's")
    parser.add_argument("--precision", default="32-true", help="the Trainer's")
    parser.add_argument("--workers", type=positive, nargs="+", default=[2])
    parser.add_argument("--batch-size", type=positive, default=16)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    print_heading("lightning", "opencv-python-headless")
    print(f"Batches of {options.batch_size}, {options.rounds} turns of {options.seconds:g} s.")
    titles = ["Workers", *(way.rjust(21) for way in WAYS)]
    table = Table({"Job": max(map(len, options.jobs))}, titles)
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            job = jobs[name](options.photos, Path(folder))
            for workers in options.workers:
                row = partial(measure, job, workers, Path(folder, "cache"), options)
                table.add(name, str(workers), *in_fork(row))


if __name__ == "__main__":
    main()
