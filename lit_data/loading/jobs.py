"""Running the calls that fill caches, in processes and behind a progress bar."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from lit_data.loading.workers import in_parallel
from lit_data.options import LoaderOptions
from lit_data.progress import progress_bar


def run_jobs(
    title: str,
    jobs: Sequence[Callable[[], object]],
    workers: int,
    options: LoaderOptions,
    share: slice = slice(None),
) -> None:
    """Run some jobs, or a share of them, for their effect."""
    numbers = range(len(jobs))[share]
    processes = min(workers, len(numbers))
    done = in_parallel(partial(_call, jobs), numbers, processes if processes > 1 else 0, options)
    with closing(done), progress_bar(title, "shards", done, len(numbers)) as bar:
        for _ in bar:
            pass


def _call(jobs: Sequence[Callable[[], object]], number: int) -> None:
    """Run one of the jobs, so that only a number travels to the worker."""
    jobs[number]()
