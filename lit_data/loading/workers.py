# TEMPORARY
"""Former names."""

# ruff: noqa
import importlib
from typing import Any

from lit_data.parallel import available_cpus as available_cpus
from lit_data.parallel import one_torch_thread as one_torch_thread
from lit_data.parallel import process_map


def in_parallel(function: Any, items: Any, workers: int, options: Any, timeout: float = 0) -> Any:
    return process_map(function, items, workers, options.multiprocessing_context, timeout=timeout)


def torch_arguments(options: Any, workers: int) -> Any:
    return importlib.import_module("lit_data.loading.loader").torch_arguments(options, workers)
