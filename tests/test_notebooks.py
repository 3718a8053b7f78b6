"""The notebooks run from top to bottom, and are committed with their outputs."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT, free_port, shm_files

FOLDER = ROOT / "notebooks"


def outputs(notebook):
    found = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pictures = sum("image/png" in output.get("data", {}) for output in found)
    return "".join(output.get("text", "") for output in found), pictures


@pytest.mark.parametrize(
    ("name", "running", "words", "pictures"),
    [
        pytest.param(
            "client",
            True,
            ("Connected.", "The same mask as Client's: True"),
            3,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "client", False, ("Ready:", "The same mask as Client's: True"), 3, marks=pytest.mark.ci
        ),
        pytest.param(
            "your_bundle",
            False,
            ("5 lines edited", "exact: Dice", "Dice with the script"),
            2,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_notebook_runs(request, monkeypatch, name, running, words, pictures):
    url = (
        request.getfixturevalue("server").grpc_url if running else f"grpc://127.0.0.1:{free_port()}"
    )
    monkeypatch.setenv("MONAI_TRITON_URL", url)
    notebook, before = nbformat.read(FOLDER / f"{name}.ipynb", 4), shm_files()
    assert outputs(notebook)[1] >= pictures, "as committed"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": FOLDER}}).execute()
    text, drawn = outputs(notebook)
    assert all(word in text for word in words) and drawn >= pictures, text
    assert shm_files() <= before
