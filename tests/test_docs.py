import csv
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from onnxruntime import InferenceSession
from PIL import Image

import convnetlab as cnl
from convnetlab.models.backbones.timm import TimmBackbone
from convnetlab.models.registry import NETS
from convnetlab.training.optimisers import OPTIMISERS
from convnetlab.training.optimisers.schedule import Schedule
from convnetlab.training.recipe import DataSettings, NetOptions
from convnetlab.training.regularisers import REGULARISERS

ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_python_examples_run(name):
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL)), {})


def test_every_setting_is_documented():
    parts = [
        *NETS.values(),
        TimmBackbone,
        *OPTIMISERS.values(),
        *REGULARISERS,
        Schedule,
        NetOptions,
        DataSettings,
    ]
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


def option(arguments, name):
    return arguments[arguments.index(name) + 1] if name in arguments else None


def check_fit(arguments, result):
    run = cnl.open_run(result["path"])
    data = arguments[1] if arguments[0] == "fit" else "photos"
    assert result["accuracy"] == cnl.evaluate(run, data)["accuracy"]
    assert f"{result['accuracy']:.1%}" in (run.path / "report.html").read_text("utf-8")
    assert (option(arguments, "--model") or "") in run.model_name
    assert option(arguments, "--out") in {None, run.path.as_posix()}


def check_predict(arguments, result):
    assert result == cnl.predict(arguments[1], [row["path"] for row in result])
    assert {Path(row["path"]).name for row in result} & {"a.jpg", "one.jpg"}
    if table := option(arguments, "--out"):
        rows = csv.DictReader(Path(table).read_text("utf-8").splitlines())
        assert [row["label"] for row in rows] == [row["label"] for row in result]


def check_evaluate(arguments, result):
    assert result["accuracy"] == cnl.open_run(arguments[1]).metrics["accuracy"]


def check_check(arguments, result):
    assert result["judged"] == result["count"] == 36
    assert "36 images" in Path(result["path"]).read_text("utf-8")


def check_explain(arguments, result):
    assert len(result) == max(1, sum(word.endswith(".jpg") for word in arguments))
    assert all(np.ptp(Image.open(row["picture"])) for row in result)
    assert all(("check" in row) == ("--check" in arguments) for row in result)


def check_attack(arguments, result):
    [name, *_] = (name for name in result["pictures"] if name.endswith("-adversarial.png"))
    assert Image.open(name).size == (16, 16)
    assert result["robust_accuracy"] <= result["clean_accuracy"]
    assert result["success_rate"] >= 1 - result["robust_accuracy"] - 1e-9 or "--target" in arguments


def check_fool(arguments, result):
    [answer] = cnl.predict(arguments[1], option(arguments, "--out"))
    assert (answer["label"], answer["confidence"] >= 0.99) == (option(arguments, "--target"), True)


def check_export(arguments, result):
    pixels = cnl.read_image("a.jpg")[None].contiguous() / 255
    [logits] = InferenceSession(option(arguments, "--out")).run(None, {"pixels": pixels.numpy()})
    np.testing.assert_allclose(logits, cnl.load(arguments[1])(pixels).detach(), atol=1e-3)


def check_study(arguments, result):
    if "--list" in arguments:
        assert all(f"`{name}`" in PAGES["studies.md"] for name in result)
        return
    page = Path(result["path"], "report.html").read_text("utf-8")
    assert all(len(row["accuracies"]) == 2 and row["name"] in page for row in result["variants"])


def check_report(arguments, result):
    assert Path("opened").read_text() == Path(result["path"]).resolve().as_uri()


check_ensemble = check_fit


@pytest.mark.usefixtures("small_backbones")
@pytest.mark.parametrize(
    "block", [block for text in PAGES.values() for block in commands(text)], ids=lambda b: b[0][0]
)
def test_commands_do_what_they_say(block, cli, things_the_manual_names, monkeypatch, request):
    """They run as they stand, but studies get two seeds, and nets and Square a few steps."""
    shutil.copytree(things_the_manual_names, ".", dirs_exist_ok=True)
    if block[0][:2] == ["fit", "photos/"]:
        shutil.rmtree("runs/photos")
    monkeypatch.setattr("webbrowser.open", Path("opened").write_text)
    monkeypatch.setattr("convnetlab.attacks.runner._FIRST_QUERIES", 10)
    monkeypatch.setattr(Schedule, "total_steps", lambda *_: 2)
    for arguments in block:
        more = ["--seeds", "2"] if arguments[0] == "study" else []
        if "--cluster" in arguments:
            address, start_worker = request.getfixturevalue("cluster")
            start_worker()
            arguments = [*arguments[:-1], address, "--set", "steps=2"]
        globals()[f"check_{arguments[0]}"](arguments, cli(*arguments, *more, "--json").json)


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (ROOT if name == "README.md" else ROOT / "docs") / (target or name)
            assert path.exists(), (name, target)
            headings = re.findall(r"^#+ (.*)", PAGES.get(path.name, ""), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
            assert not anchor or anchor in slugs, (name, anchor)
