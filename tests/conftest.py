import gc
import logging
import multiprocessing
import os
from functools import cache
from pathlib import Path

import hypothesis
import pytest
import torch

from lit_data import LoaderOptions

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.contract", "tests.support")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the millions of objects that importing makes."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    from tests.contract.suite import is_costly  # Only once its assertions are to be rewritten.

    for item in filter(is_costly, items):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    os.environ["LIT_DATA_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # Many tests patch what workers run. `spawn` and `forkserver` have tests of their own.
    multiprocessing.set_start_method("fork", force=True)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


@pytest.fixture(params=[False, True], ids=["in-worker", "on-device"])
def executor(request):
    """The loader options of each executor of views."""
    return LoaderOptions(device_transforms=request.param)


@pytest.fixture(scope="session")
def example_of(tmp_path_factory):
    """Gives a family's `Example`. Its files are written once, so tests must leave them alone."""
    from lit_data.testing.examples import EXAMPLES  # Late, as it imports Lightning.

    return cache(lambda family: EXAMPLES[family](tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def reference():
    """Real photos and the original loaders' outputs, which their licences keep out of this tree."""
    default = Path(__file__).parents[2] / "shared"
    folder = Path(os.environ.get("LIT_DATA_REFERENCE", default)).resolve()
    if not (folder / "expected").is_dir():
        pytest.skip("no reference data: set LIT_DATA_REFERENCE to its folder")
    return folder
