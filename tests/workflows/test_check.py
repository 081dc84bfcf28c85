import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps

import convnetlab as cnl
from convnetlab.data.oddities import find_foreign
from convnetlab.workflows import check


@pytest.fixture
def faulty(tmp_path, write_folders):
    root = tmp_path / "set"
    write_folders(root / "train", per_class=25, noise=60)
    write_folders(root / "test", per_class=5, noise=60, seed=1)
    (root / "train/across/000.png").rename(root / "train/down/misfiled.png")
    (root / "train/down/cut.png").write_bytes((root / "train/down/001.png").read_bytes()[:90])
    shutil.copy(root / "train/across/003.png", root / "train/plain/twin.png")
    Image.open(root / "train/down/004.png").save(root / "test/down/leak.jpg", quality=98)
    (root / "train/rare").mkdir()
    Image.new("RGB", (16, 16), "red").save(root / "train/rare/only.png")
    return root


def test_each_planted_fault_is_found_and_no_file_changes(cli, faulty):
    def content():
        return {path: path.read_bytes() for path in faulty.rglob("*") if path.is_file()}

    def inside(paths):
        return {Path(path).relative_to("set").as_posix() for path in paths}

    before, found = content(), cli("check", "set", "--json").json
    twins = {"train/across/003.png", "train/plain/twin.png"}
    leak = {"train/down/004.png", "test/down/leak.jpg"}
    assert inside(found["unreadable"]) == {"train/down/cut.png"}
    assert sorted(map(inside, found["duplicates"]), key=min) == [leak, twins]
    assert [inside(paths) for paths in found["conflicts"] + found["leaks"]] == [twins, leak]
    assert {
        (Path(s["path"]).name, s["label"], s["suggested"]) for s in found["suspect_labels"][:2]
    } == {
        ("misfiled.png", "down", "across"),
        ("twin.png", "plain", "across"),
    }
    assert found["small_classes"] == {"rare": 1}
    assert Path(found["path"]).read_text("utf-8").count("<img") >= 6
    assert content() == before


def test_a_run_reports_a_near_copy_as_a_leak_and_so_does_evaluate(faulty, tiny):
    run = cnl.fit(faulty, **tiny, out="run")
    assert run.metrics["leaks"]["count"] == cnl.evaluate("run", faulty)["leaks"]["count"] == 1
    assert "Take the copies out of the test set" in (run.path / "report.html").read_text("utf-8")


@pytest.mark.usefixtures("small_backbones")
@pytest.mark.parametrize("most", [6000, 60])  # all are cross-validated, or some only predicted
def test_changed_labels_come_first(stripes, monkeypatch, most):
    monkeypatch.setattr(check, "_MOST_TO_LEARN_FROM", most)
    images, labels = stripes(40, side=48, noise=10)
    changed = [0, 17, 34, 51, 68, 85]
    labels[changed] = np.roll(labels, 1)[changed]
    found = cnl.check((images, labels)).findings
    assert found.judged == 120
    assert found.wrong_labels.interval[0] <= 6 <= found.wrong_labels.interval[1]
    assert {int(suspect.path) for suspect in found.suspect_labels[:6]} == set(changed)


def test_data_too_small_to_train_on_is_still_checked(cli, tmp_path, write_folders, monkeypatch):
    monkeypatch.chdir(write_folders(tmp_path / "set", per_class=1))
    outcome = cli("check", ".")
    assert (outcome.status, "plain: 1" in outcome.out) == (0, True)
    assert not Path("checks").exists()


@pytest.fixture
def textures(blobs):
    """Pictures with detail, in two classes that no simple cue gives away."""
    noise = np.random.default_rng(0).normal(0, 12, (60, 48, 48, 3))
    images = (blobs(60, side=48) + noise).clip(0, 255).astype(np.uint8)
    return {f"{'ab'[n % 2]}/{n}.png": Image.fromarray(image) for n, image in enumerate(images)}


@pytest.mark.usefixtures("small_backbones")
def test_dark_and_blurred_pictures_are_found_and_shown(cli, textures, write_images):
    clean = cnl.check(write_images("clean", textures)).findings
    assert (clean.odd_pictures["dark"], clean.odd_pictures["blurred"], clean.shortcuts) == (
        (),
        (),
        (),
    )
    textures["a/4.png"] = textures["a/4.png"].point(lambda value: value // 5)
    textures["b/7.png"] = textures["b/7.png"].filter(ImageFilter.GaussianBlur(2))
    found = cli("check", write_images("set", textures), "--json").json
    odd = {
        kind: [Path(p).name for p in found["odd_pictures"][kind]] for kind in ("dark", "blurred")
    }
    assert odd == {"dark": ["4.png"], "blurred": ["7.png"]}
    assert "Pictures that look dark: 1" in Path(found["path"]).read_text("utf-8")


def test_foreign_pictures_are_found_even_as_a_group_of_copies():
    features = torch.randn(100, 50) + 9 * torch.eye(50)[0]
    features[:4] = torch.randn(50)
    images = cnl.ImageSet(
        torch.randint(256, (100, 1, 4, 4)).byte(), torch.arange(100) % 2, ("a", "b")
    )
    images.with_ids(group_ids=torch.arange(100).clamp_min(3))
    assert sorted(find_foreign(features, images).tolist()) == [0, 1, 2, 3]


@pytest.mark.usefixtures("small_backbones")
@pytest.mark.parametrize(
    ("cue", "change"),
    [
        ("size", lambda image: image.resize((52, 50))),
        ("brightness", lambda image: image.point(lambda value: value * 0.6)),
        ("border", lambda image: ImageOps.expand(image.crop((2, 2, 46, 46)), 2, "gray")),
    ],
)
def test_a_class_that_one_cue_gives_away_is_a_shortcut(cli, textures, write_images, cue, change):
    changed = {name: change(one) if name[0] == "a" else one for name, one in textures.items()}
    assert f"a, by its {cue} alone" in cli("check", write_images("set", changed)).out
