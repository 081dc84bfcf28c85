import re
import shlex
import shutil
from contextlib import nullcontext
from pathlib import Path

import nbclient
import nbformat
import pytest
from PIL import Image

import convnetlab as cnl
from convnetlab.nets import NETS
from convnetlab.nets.backbone import Timm
from convnetlab.optim import OPTIMISERS
from convnetlab.optim.schedule import Schedule
from convnetlab.recipe import Design, Sample
from convnetlab.regularisers import REGULARISERS

ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_python_examples_run(name):
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL)), {})


def test_every_setting_is_documented():
    parts = [*NETS.values(), Timm, *OPTIMISERS.values(), *REGULARISERS, Schedule, Design, Sample]
    settings = {name for part in parts for name in part.model_fields} - {"model"}
    assert settings <= set(re.findall(r"`(\w+)", PAGES["recipes.md"]))


def commands(text):
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    found = [re.findall(r"^convnetlab (.*)", block, re.MULTILINE) for block in blocks]
    return [[shlex.split(line, comments=True) for line in lines] for lines in found if lines]


@pytest.fixture(scope="module")
def things_the_manual_names(tmp_path_factory, write_folders):
    root = tmp_path_factory.mktemp("manual")
    photos = write_folders(root / "photos", per_class=12)
    for old, new in {"across": "cat", "down": "dog"}.items():
        (photos / old).rename(photos / new)
    for name in ("more-photos", "new", "cifar10", "svhn"):  # a folder comes before a download
        shutil.copytree(photos, root / name)
    for name in ("a.jpg", "b.jpg", "one.jpg", "new/a.jpg"):
        Image.open(next((photos / "dog").iterdir())).save(root / name)
    (root / "mine.toml").write_text(re.findall(r"```toml\n(.*?)```", PAGES["studies.md"], re.S)[0])
    run = cnl.fit(photos, model="lenet", steps=60, batch_size=16)
    for name in ("photos", "a", "b", "c"):
        run.save(root / "runs" / name)
    return root


@pytest.mark.usefixtures("small_backbones")
@pytest.mark.parametrize(
    "block", [block for text in PAGES.values() for block in commands(text)], ids=lambda b: b[0][0]
)
def test_commands_run(block, cli, things_the_manual_names, tmp_path, monkeypatch):
    """As they stand, but studies get two seeds and nets a few steps."""
    shutil.copytree(things_the_manual_names, tmp_path, dirs_exist_ok=True)
    if block[0][:2] == ["fit", "photos/"]:
        shutil.rmtree("runs/photos")
    monkeypatch.setattr("webbrowser.open", lambda url: None)
    monkeypatch.setattr("convnetlab.api.on_cluster", lambda *_: nullcontext())
    monkeypatch.setattr("convnetlab.studies.running.rehearse", lambda *_: 1)
    monkeypatch.setattr("convnetlab.attacks.campaign._FIRST_QUERIES", 10)
    monkeypatch.setattr(Schedule, "total_steps", lambda *_: 2)
    for arguments in block:
        outcome = cli(*arguments, *(["--seeds", "2"] if arguments[0] == "study" else []))
        assert outcome.status == 0, (arguments, outcome.err)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_show_pictures(path):
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert sum("<img" in data.get("text/html", "") for data in shown) >= 7


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (ROOT if name == "README.md" else ROOT / "docs") / (target or name)
            assert path.exists(), (name, target)
            headings = re.findall(r"^#+ (.*)", PAGES.get(path.name, ""), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
            assert not anchor or anchor in slugs, (name, anchor)
