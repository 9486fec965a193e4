"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from typing import Any
from lit_data import parallel


def run_jobs(title: str, jobs: Any, workers: int, options: Any, share: slice = slice(None)) -> None:
    parallel.run_jobs(title, jobs[share], workers, options.multiprocessing_context)
