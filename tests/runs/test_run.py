import json
import shutil
import socket
from pathlib import Path

import numpy as np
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
    run = cnl.fit(data, steps=3, device="cpu", out="here", report=False, **settings)
    shutil.move("here", "there")
    monkeypatch.delattr(socket, "socket")
    opened = cnl.open_run("there")
    assert torch.equal(opened.model.probabilities(data.test.images), run.evidence.test.outputs)
    assert (opened.metrics, opened.history, opened.recipe) == (run.metrics, run.history, run.recipe)


def test_a_run_records_its_split(stored_run, photos):
    record = json.loads((stored_run / "run.json").read_text())
    assert record["data"]["split"] == {k: list(v.names) for k, v in cnl.load_data(photos).items()}
    assert record["format_version"] == 2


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
    file.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(cnl.InputError, match="newer convnetlab"):
        cnl.load("run")


def test_changed_weights_and_those_of_another_run_are_noticed(stored_run, photos, tmp_path):
    file = shutil.copytree(stored_run, tmp_path / "run") / "model.safetensors"
    other = cnl.fit(photos, model="lenet", steps=1).files()[file.name]
    for content in (file.read_bytes()[:-4] + b"oops", other):
        file.write_bytes(content)
        with pytest.raises(cnl.InputError, match="missing or damaged"):
            cnl.load("run")


@pytest.mark.parametrize(
    "edit",
    [
        {"cost": {}},
        {"classes": ["one"]},
        {"history": [{"step": 1}]},
        {"size": [10**7, 10**7]},
        {"image_format": {"height": 4, "width": 4, "value_range": [0, 0]}},
    ],
)
def test_an_edited_record_gets_a_message(stored_run, tmp_path, edit):
    file = shutil.copytree(stored_run, tmp_path / "run") / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(cnl.InputError, match=r"run\.json is missing or damaged"):
        cnl.report("run")


def test_a_run_opens_nothing_that_its_recipe_names(data, tiny, monkeypatch):
    np.save("bank.npy", np.stack([np.eye(3)] * 4))
    run = cnl.fit(data, **tiny, filters="bank.npy", out="run", report=False)
    Path("bank.npy").write_text("no longer an array")
    monkeypatch.delattr(np, "load")
    assert torch.equal(cnl.load("run")(data.test.images), run.model(data.test.images))
