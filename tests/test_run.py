import json
import shutil
import socket

import pytest
import torch

import convnetlab as cnl


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "fastnet", "tta": True, "flip": True},
        {"model": "multistage", "widths": [4, 8], "size": 24},
        {"model": "lenet", "widths": [2], "equal_mlp": True, "crop": 8},
    ],
)
def test_a_moved_run_predicts_the_same_offline(data, settings, monkeypatch):
    run = cnl.fit(data, steps=3, out="here", report=False, **settings)
    shutil.move("here", "there")
    monkeypatch.delattr(socket, "socket")
    opened = cnl.open_run("there")
    assert torch.equal(
        opened.model.probabilities(data.test.images), run.evidence.test_probabilities
    )
    assert (opened.metrics, opened.history, opened.recipe) == (run.metrics, run.history, run.recipe)


def test_a_run_records_its_split(stored_run, photos):
    record = json.loads((stored_run / "run.json").read_text())
    assert record["data"]["split"] == {k: list(v.names) for k, v in cnl.load_data(photos).items()}
    assert record["format_version"] == 1


def test_a_run_is_replaced_only_on_request_and_other_files_stay(data, tiny, stored_run, tmp_path):
    folder = shutil.copytree(stored_run, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(cnl.InputError, match="holds a run"):
        cnl.fit(data, **tiny, out=folder)
    assert (folder / "run.json").read_bytes() == (stored_run / "run.json").read_bytes()
    cnl.fit(data, **tiny, out=folder, overwrite=True, report=False)
    assert cnl.open_run(folder).recipe["steps"] == 12
    assert (folder / "notes.txt").read_text() == "mine"
    assert not (folder / "report.html").exists()


def test_a_folder_of_other_files_is_never_written_to(data, tiny, photos):
    with pytest.raises(cnl.InputError, match="holds other files"):
        cnl.fit(data, **tiny, out=photos, overwrite=True)


@pytest.mark.parametrize("name", ["run.json", "model.safetensors", "evidence.safetensors"])
def test_a_damaged_file_is_named(stored_run, tmp_path, name):
    file = shutil.copytree(stored_run, tmp_path / "run") / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(cnl.InputError, match=f"{name} is missing or damaged"):
        cnl.load("run")


def test_a_run_from_a_newer_version_is_refused(stored_run, tmp_path):
    file = shutil.copytree(stored_run, tmp_path / "run") / "run.json"
    file.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(cnl.InputError, match="newer convnetlab"):
        cnl.load("run")
