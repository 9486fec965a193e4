"""Runs each notebook in an empty namespace. They share a kernel, as importing takes longest."""

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

from tests.manual.pages import NOTEBOOKS

# One that forks ranks comes first, as it cannot once another has used a GPU.
IN_ORDER = sorted(NOTEBOOKS, key=lambda path: "ddp_notebook" not in path.read_text())


@pytest.fixture(scope="module")
def kernel():
    manager = AsyncKernelManager()
    yield manager
    if manager.has_kernel:
        run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.slow
@pytest.mark.parametrize("path", IN_ORDER, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_each_plot_once(path, kernel, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    start = f"import os\nos.chdir({str(tmp_path)!r})\n%reset -f"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(start))
    client = NotebookClient(notebook, km=kernel)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            images = [out for out in cell.outputs if "image/png" in out.get("data", {})]
            assert len(images) == cell.source.count(".plot(") + cell.source.count(".preview(")
    assert not list(tmp_path.iterdir())
