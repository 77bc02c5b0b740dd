"""Runs each notebook in a real kernel. As a program, it saves them with their output."""

import os
import tempfile
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.support import CHECKOUT

NOTEBOOKS = sorted((CHECKOUT / "notebooks").glob("*.ipynb"))


def executed(path, folder):
    notebook = nbformat.read(path, 4)
    nbclient.execute(notebook, cwd=str(folder), record_timing=False)
    return notebook


def shown(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.long
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_with_pictures_and_bars_and_no_warning(path, tmp_path):
    outputs = shown(executed(path, tmp_path))
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 2
    assert any("<progress" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert not [output.text for output in outputs if output.get("name") == "stderr"]


if __name__ == "__main__":
    for path in NOTEBOOKS:
        with tempfile.TemporaryDirectory() as folder:
            notebook = executed(path, folder)
        for output in shown(notebook):
            if "image/png" in output.get("data", ()):  # Pillow offers a JPEG too, and its address in memory.
                output.data = {"image/png": output.data["image/png"]}
        Path(path).write_text(nbformat.writes(notebook).replace(os.path.realpath(folder) + os.sep, "") + "\n")
