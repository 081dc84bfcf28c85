"""Run the course's notebooks, and save them without the pictures that belong to the data sets.

    python examples/refresh.py [NOTEBOOK ...]

They run in the working directory, where a folder `svhn` or `tiny-imagenet` comes before the
download. Afterwards, check that the text under each result still agrees with it.
"""

import os
import sys
from pathlib import Path

import nbclient
import nbformat
from nbformat import NotebookNode

FOLDER = Path(__file__).resolve().parent
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def tagged(notebook: NotebookNode, tag: str) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", ())]


def execute(path: Path, **parameters: object) -> NotebookNode:
    """Run a notebook, with `parameters` in place of the values in its cell of that tag."""
    notebook = nbformat.read(path, as_version=4)
    [cell] = tagged(notebook, "parameters")
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    imports = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    client = nbclient.NotebookClient(notebook, timeout=1800, record_timing=False)
    return client.execute(env=os.environ | {"PYTHONPATH": imports})


def save(notebook: NotebookNode, path: Path) -> None:
    for cell in tagged(notebook, "shows-data"):
        cell.outputs, cell.execution_count = [], None
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in list(map(Path, sys.argv[1:])) or NOTEBOOKS:
        save(execute(path), path)
        print(f"Saved {path.name}")
