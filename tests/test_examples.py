import re
import runpy
from pathlib import Path

import nbformat
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
REFRESH = runpy.run_path(str(EXAMPLES / "refresh.py"))
execute, save, tagged = (REFRESH[name] for name in ("execute", "save", "tagged"))

TINY = {
    "DIGITS": "digits",
    "PHOTOS": "digits",
    "SIZE": 12,
    "PHOTO_SIZE": 12,
    "IMAGES": 140,
    "STEPS": 4,
    "MAX_SEEDS": 2,
    "SAMPLE": 8,
}

each_notebook = pytest.mark.parametrize("path", REFRESH["NOTEBOOKS"], ids=lambda path: path.stem)


def has_figure(cell):
    shown = [output.get("data", {}) for output in cell.get("outputs", [])]
    return any("image/png" in data or "<img" in data.get("text/html", "") for data in shown)


@each_notebook
def test_notebooks_run_and_draw_their_figures(path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    saved, fresh = nbformat.read(path, as_version=4), execute(path, **TINY)
    for before, after in zip(saved.cells, fresh.cells, strict=True):
        assert has_figure(after) or not has_figure(before), after.source
    assert all(map(has_figure, tagged(fresh, "shows-data")))

    save(fresh, Path("again.ipynb"))
    again = nbformat.read("again.ipynb", as_version=4)
    assert not any(cell.outputs for cell in tagged(again, "shows-data"))


@each_notebook
def test_notebooks_are_saved_with_results_but_no_pictures_of_data(path):
    notebook = nbformat.read(path, as_version=4)
    hidden = tagged(notebook, "shows-data")
    code = [cell for cell in notebook.cells if cell.cell_type == "code" and cell not in hidden]
    assert not any(cell.outputs for cell in hidden)
    assert all(cell.execution_count for cell in code)
    assert sum(map(has_figure, code)) >= 3
    outputs = [output for cell in code for output in cell.outputs]
    assert not [out for out in outputs if out.output_type == "error" or out.get("name") == "stderr"]
    assert path.stat().st_size < 700_000


def test_the_manual_links_every_notebook():
    manual = (EXAMPLES.parent / "docs" / "python.md").read_text("utf-8")
    linked = re.findall(r"\(\.\./examples/(.*?\.ipynb)\)", manual)
    assert linked == [path.name for path in REFRESH["NOTEBOOKS"]] != []
