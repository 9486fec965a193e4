"""Runs each notebook in a kernel of its own."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.manual.pages import NOTEBOOKS


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_each_plot_once(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            images = [out for out in cell.outputs if "image/png" in out.get("data", {})]
            assert len(images) == cell.source.count(".plot(") + cell.source.count(".preview(")
    assert not list(tmp_path.iterdir())
