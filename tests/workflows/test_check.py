import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convnetlab as cnl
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
    assert {int(suspect.path) for suspect in found.suspect_labels[:6]} == set(changed)


def test_data_too_small_to_train_on_is_still_checked(cli, tmp_path, write_folders, monkeypatch):
    monkeypatch.chdir(write_folders(tmp_path / "set", per_class=1))
    outcome = cli("check", ".")
    assert (outcome.status, "plain: 1" in outcome.out) == (0, True)
    assert not Path("checks").exists()
