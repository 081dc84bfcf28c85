import csv
import json
import shutil
import subprocess
import sys

import pytest

import convnetlab as cnl

QUICK = ("--model", "mlp", "--epochs", "3", "--set", "hidden=16,8", "--no-report")


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def test_the_main_job_from_a_fresh_process(tmp_path):
    result = json.loads(python("-m", "convnetlab", "fit", "digits", "--json").stdout)
    assert result["interval"][0] < result["accuracy"] >= 0.98
    assert result["classes"] == list("0123456789")
    assert sum(result["counts"][split] for split in ("train", "val", "test")) == 1797
    assert (tmp_path / "runs/digits/report.html").exists()


def test_help_does_not_import_torch():
    result = python("-X", "importtime", "-m", "convnetlab", "fit", "--help")
    assert "--recipe" in result.stdout
    assert "torch" not in result.stderr


def test_fit_evaluate_predict_and_report_agree(cli, photos):
    fitted = cli("fit", photos, *QUICK, "--out", "run", "--json").json
    evaluated = cli("evaluate", "run", photos, "--json").json
    assert {key: fitted[key] for key in evaluated} == evaluated
    test = [photos / name for name in cnl.load_data(photos).test.names]
    rows = cli("predict", "run", *test, "--json").json
    right = [row["label"] == path.parent.name for row, path in zip(rows, test, strict=True)]
    assert sum(right) / len(right) == fitted["accuracy"]
    assert cli("report", "run").out.strip().endswith("report.html")


def test_a_second_fit_goes_beside_the_first(cli, photos, tmp_path):
    for _ in range(2):
        assert cli("fit", photos, *QUICK).status == 0
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["photos", "photos-2"]
    assert cli("ensemble", "runs/photos", "runs/photos-2", "--out", "both", "--json").json[
        "members"
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit missing", "no file or folder missing"),
        ("fit empty", "no images in empty"),
        ("fit one", "only one class"),
        ("fit digits --set epohcs=3", "Did you mean 'epochs'"),
        ("fit digits --set epochs", "KEY=VALUE"),
        ("fit digits --epochs -1", "epochs = -1"),
        ("fit digits --model lenet --set crop=20", "larger than the images"),
        ("fit digits --model resnet", "Unknown model"),
        ("fit digits --model timm/resnet188", "Did you mean 'resnet18'"),
        ("predict timm/local-dir:empty one", "Unknown timm model"),
        ("fit digits --recipe mine.toml", "no recipe file"),
        ("fit digits --device tpu", "no device 'tpu'"),
        ("fit digits --resize squash", "Unknown way to resize"),
        ("fit digits --out run", "--overwrite"),
        ("fit digits --out run/run.json/x", "is a file"),
        ("predict empty one", "has no run.json"),
        ("predict run missing.png", "no file or folder missing.png"),
        ("evaluate run digits", "not trained on this class"),
        ("ensemble run --out both", "two runs or more"),
        ("study", "Give a study and its data"),
        ("study regularizers digits", "Did you mean 'regularisers'"),
        ("study lenet digits --out run", "holds other files"),
        ("report missing", "no folder missing"),
    ],
)
def test_bad_input_gets_status_2_and_trains_nothing(
    cli, command, message, tmp_path, photos, stored_run, monkeypatch
):
    (tmp_path / "empty").mkdir()
    shutil.copytree(photos / "down", tmp_path / "one" / "down")
    shutil.copytree(stored_run, tmp_path / "run")
    monkeypatch.setattr("convnetlab.training.fit_model.train", lambda *_: pytest.fail("it trained"))
    outcome = cli(*command.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert not (tmp_path / "runs").exists()


def test_a_run_whose_folder_is_taken_while_it_trains_is_not_lost(photos, stored_run):
    def take_the_folder(update):
        shutil.copytree(stored_run, "run", dirs_exist_ok=True)

    run = cnl.fit(photos, model="mlp", steps=2, out="run", progress=take_the_folder)
    assert str(run.path) == "run-2"
    assert cnl.open_run("run").model_name == "lenet"


def test_predictions_as_a_table_stay_text_and_replace_only_predictions(cli, photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "set")
    (root / "down").rename(root / "=1+1")
    cnl.fit(root, model="mlp", batch_size=16, out="run", report=False)
    for _ in range(2):
        assert cli("predict", "run", root / "=1+1", "--out", "out.csv").status == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == ["'=1+1"] * 30
    (tmp_path / "labels.csv").write_text("path,label\n")
    assert cli("predict", "run", root, "--out", "labels.csv").status == 2
    assert (tmp_path / "labels.csv").read_text() == "path,label\n"


def test_study(cli, photos, tmp_path):
    assert "regularisers" in cli("study", "--list").out
    (tmp_path / "rates.toml").write_text('recipe = "mlp"\n[grid]\nlr = [0.001, 0.01]')
    variants = cli("study", "rates.toml", photos, "--seeds", 2, "--epochs", 1, "--json").json[
        "variants"
    ]
    assert [variant["name"] for variant in variants] == ["lr=0.001", "lr=0.01"]
    assert variants[1]["interval"][0] < variants[1]["effect"] < variants[1]["interval"][1]
    assert (tmp_path / "studies/rates-photos/report.html").exists()
