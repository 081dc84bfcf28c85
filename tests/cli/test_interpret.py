import shutil
from pathlib import Path

import pytest

import convnetlab as cnl
from convnetlab.saliency.maps import METHODS


def test_explain_writes_a_picture_for_each_image_even_of_one_name(
    cli, stored_run, photos, tmp_path
):
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "x.png").write_bytes((photos / "down/001.png").read_bytes())
    rows = cli("explain", stored_run, "a", "b/x.png", "--check", "--set", "steps=4", "--json").json
    assert [row["label"] for row in rows] == ["down", "down"]
    assert len({row["picture"] for row in rows}) == 2
    assert cnl.read_image(rows[0]["picture"]).shape == (3, 256, 256)
    assert len(rows[0]["check"]["deletion"]) == 11


def test_a_class_model_image_is_of_that_class(cli, stored_run):
    [row] = cli("explain", stored_run, "--method", "class-model", "--target", "down", "--json").json
    assert cnl.predict(stored_run, row["picture"])[0]["label"] == "down"


@pytest.mark.parametrize("budget", [("--eps", "80/255"), ("--norm", "l2", "--eps", "6")])
def test_the_saved_file_still_fools_the_model(cli, stored_run, photos, budget):
    result = cli(
        "attack", stored_run, photos / "down/001.png", *budget, "--out", "out", "--json"
    ).json
    assert (result["clean_accuracy"], result["robust_accuracy"]) == (1, 0)
    assert cnl.predict(stored_run, "out/001-adversarial.png")[0]["label"] != "down"
    assert Path("out/001-figure.png").exists()


def test_attack_on_data(cli, stored_run, photos):
    untouched = cli("attack", stored_run, photos, "--eps", 0, "--json").json
    assert untouched["robust_accuracy"] == cnl.open_run(stored_run).metrics["accuracy"]
    attacked = cli("attack", stored_run, photos, "--eps", "40/255", "--limit", 3, "--json").json
    assert attacked["count"] == 3
    assert attacked["robust_accuracy"] < attacked["clean_accuracy"]
    assert Path("attacks-2/accuracy-against-eps.png").exists()


def test_predict_agrees_with_fool(cli, stored_run, photos):
    command = ("fool", stored_run, "--target", "across", "--start", photos / "down/001.png")
    fooled = cli(*command, "--out", "a.png", "--json").json
    [row] = cli("predict", stored_run, "a.png", "--json").json
    assert (row["label"], row["confidence"]) == ("across", fooled["confidence"])
    assert cli(*command, "--out", "a.png").status == 2

    failed = cli(*command, "--out", "b.png", "--steps", 1)
    assert (failed.status, "failed" in failed.err, Path("b.png").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain RUN IMAGE --target dwon", "Did you mean 'down'"),
        ("explain RUN", "at least one image"),
        ("attack RUN IMAGE --eps 8", "Try 8/255"),
        ("attack RUN IMAGE --eps -1/255", "zero or more"),
        ("attack RUN IMAGE --norm l1", "Unknown norm"),
        ("fool RUN --target down --out a.jpg", ".png"),
    ],
)
def test_bad_input(cli, stored_run, photos, command, message):
    words = {"RUN": stored_run, "IMAGE": photos / "down/001.png"}
    outcome = cli(*(words.get(word, word) for word in command.split()))
    assert (outcome.status, message in outcome.err) == (2, True)


def test_the_full_report_attacks_harder_and_is_kept(cli, hard_data, tiny):
    quick = cnl.fit(hard_data, **tiny, out="run").inspection.robust_mask
    assert "upper bound" in Path("run/report.html").read_text("utf-8")
    assert cli("report", "run", "--full").status == cli("report", "run").status == 0
    full = cnl.open_run("run").inspection.robust_mask
    assert full.shape[1] == len(hard_data.test) > quick.shape[1]
    assert (full[:, : quick.shape[1]] <= quick).all()
    assert "APGD and Square" in Path("run/report.html").read_text("utf-8")


def test_what_commands_write_inside_the_data_folder_is_no_data(
    cli, stored_run, photos, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(photos, tmp_path / "set"))
    image = "down/001.png"
    commands = [
        *(("explain", stored_run, image, "--method", m, "--out", "maps") for m in METHODS),
        ("explain", stored_run, image, "--method", "gradient", "--check"),
        ("explain", stored_run, "--method", "class-model", "--target", "down", "--out", "ideal"),
        ("attack", stored_run, ".", "--limit", 2, "--steps", 1, "--out", "tries/first"),
        ("fool", stored_run, "--target", "across", "--start", image, "--out", "fooled/a.png"),
        ("fool", stored_run, "--target", "across", "--start", image, "--out", "a.png"),
    ]
    assert [cli(*command).status for command in commands] == [0] * len(commands)
    shutil.copytree(stored_run, "runs/photos")
    Path("maps").rename("moved")
    data = cnl.load_data(".")
    assert (data.classes, data.skipped) == (("across", "down", "plain"), {})
    assert len(cnl.predict(stored_run, "fooled")) == 2
