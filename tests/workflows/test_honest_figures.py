"""Figures on data that invites inflated ones. Where labels mean nothing, the truth is 50%."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.stats import binomtest

import convnetlab as cnl

MEMORISER = {"model": "mlp", "hidden": [32], "steps": 60, "batch_size": 64, "lr": 0.02}


def edited(picture):
    image = Image.fromarray(picture)
    cropped = image.crop((2, 2, 24, 24)).resize(image.size)
    return [image, ImageOps.mirror(image), cropped, image.point(lambda value: 0.7 * value)]


def page_text(run):
    return " ".join(re.sub(r"<[^>]*>", " ", cnl.report(run).read_text("utf-8")).split())


@pytest.fixture
def meaningless(blobs, write_images):
    return write_images("set", {f"{'ab'[n % 2]}/{n}.png": one for n, one in enumerate(blobs(200))})


@pytest.fixture
def patients(blobs, write_images):
    frames = (0.6 * blobs(10).repeat(30, 0) + 0.4 * blobs(300, seed=1)).astype(np.uint8)
    folder = write_images("patients", {f"{n}.png": frame for n, frame in enumerate(frames)})
    rows = (f"{n}.png,{'ab'[n // 30 % 2]},p{n // 30}" for n in range(300))
    (folder / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))
    return folder


@pytest.mark.parametrize("kind", ["copies", "tracks"])
def test_the_interval_covers_the_truth_at_about_its_rate(kind, blobs):
    covered, accuracies = 0, []
    for seed in range(20):
        looks = blobs(50, seed=seed)
        if kind == "copies":
            images = np.stack([copy for look in looks for copy in edited(look)])
        else:
            images = (0.8 * looks.repeat(4, 0) + 0.2 * blobs(200, seed=99 + seed)).astype(np.uint8)
        metrics = cnl.fit((images, np.arange(200) // 4 % 2), **MEMORISER).metrics
        covered += metrics["interval"][0] <= 0.5 <= metrics["interval"][1]
        accuracies.append(metrics["accuracy"])
    assert covered >= 17
    assert np.mean(accuracies) < 0.58


def test_every_interval_counts_groups_and_few_groups_are_named(patients, cli):
    fitted = cli("fit", patients, "--model", "mlp", "--epochs", "3", "--out", "run")
    run = cnl.open_run("run")
    groups, count = run.metrics["groups"], run.metrics["count"]
    assert count == 30 * groups
    assert f"only {groups} groups" in fitted.out
    assert f"only {groups} groups" in page_text(run)
    attack = cli("attack", "run", patients, "--eps", "1/255", "--json").json
    for found in (run.metrics, *run.metrics["by_class"], cnl.evaluate(run, patients), attack):
        assert np.ptp(found["interval"]) > 0.45


def test_a_studys_interval_counts_groups(patients):
    plan = {"base": MEMORISER, "variants": {"full": {}, "untrained": {"steps": 1, "lr": 1e-9}}}
    study = cnl.study(plan, patients, seeds=3)
    assert np.ptp(study.variants[1].interval) > 0.8
    assert "too few" in repr(study)


def test_a_pattern_gives_groups_on_the_command_line(blobs, write_images, cli):
    images = {f"{'ab'[n // 5 % 2]}/p{n // 5}_{n}.png": one for n, one in enumerate(blobs(200))}
    options = "--group-by", r"p\d+", "--json"
    fitted = cli("fit", write_images("set", images), "--model=mlp", "--epochs=1", *options)
    assert fitted.json["count"] == 5 * fitted.json["groups"]
    assert "40 groups of up to 5, tied by: the groups that you gave" in fitted.err
    assert cli("evaluate", "runs/set", "set", "--json").json["interval"] == fitted.json["interval"]


def test_edited_copies_across_a_given_split_are_leaks_and_do_not_lead(blobs, write_images, cli):
    images = {}
    for n, picture in enumerate(blobs(80)):
        images[f"{'train' if n < 60 else 'test'}/{'ab'[n % 2]}/{n}.png"] = picture
        if n < 60:
            images[f"test/{'ab'[n % 2]}/x{n}.png"] = edited(picture)[1 + n % 3]
    text = cli("fit", write_images("set", images), "--model=mlp", "--out=run").out
    metrics = cnl.open_run("run").metrics
    assert (metrics["leaks"]["count"], metrics["count"]) == (60, 80)
    assert text.startswith(f"Accuracy {metrics['leaks']['accuracy_without']:.1%} on 20 test")
    assert cnl.evaluate("run", "set")["leaks"] == metrics["leaks"]
    plan = {"base": MEMORISER | {"steps": 1}, "variants": {"a": {}, "b": {"dropout": 0.5}}}
    assert cnl.study(plan, "set", seeds=1).summary.counts["test"] == 20


@pytest.mark.parametrize("size", [None, 40, 12])
def test_what_a_source_run_has_seen_counts_for_neither_test_nor_calibration(meaningless, size):
    source = cnl.fit(meaningless, **MEMORISER | {"steps": 300}, out="a", report=False)
    data = cnl.load_data(meaningless, split_seed=1, image_size=size)
    run, unseen = cnl.fit(data, model=source), set(source.record.data.split["test"])
    assert set(run.record.data.split["test"]) == unseen & set(data.test.names)
    assert run.metrics["left_out"] == len(data.test) - run.metrics["count"]
    assert run.held_out["count"] <= len(unseen) + source.record.data.counts["val"]
    assert run.evidence.test.outputs.amax(1).mean() < 0.7


def test_a_test_set_that_the_source_has_learned_whole_is_refused(stripes, tiny):
    (images, labels), (others, _) = stripes(10), stripes(10, seed=1)
    arrays = {"y_train": labels, "y_test": labels}
    cnl.fit(arrays | {"x_train": images, "x_test": others}, **tiny, out="a", report=False)
    with pytest.raises(cnl.InputError, match="all of the test images"):
        cnl.fit(arrays | {"x_train": others, "x_test": images}, model="a")


@pytest.mark.parametrize(("side", "suffix"), [(24, ".jpg"), (60, ".png"), (37, ".webp")])
def test_evaluate_leaves_out_training_images_that_were_saved_anew(meaningless, side, suffix):
    run = cnl.fit(meaningless, **MEMORISER)
    for path in meaningless.glob("*/*"):
        (folder := Path("again", path.parent.name)).mkdir(parents=True, exist_ok=True)
        Image.open(path).resize((side, side)).save(folder / f"x{path.stem}{suffix}", quality=85)
    assert cnl.evaluate(run, "again")["count"] == run.metrics["count"]


def test_evaluate_leaves_out_new_images_of_a_group_that_was_learned(patients, blobs):
    run = cnl.fit(patients, **MEMORISER)
    learned = int(Path(run.record.data.split["train"][0]).stem) // 30
    Image.fromarray(blobs(1, seed=5)[0]).save(patients / "new.png")
    with (patients / "labels.csv").open("a") as table:
        table.write(f"\nnew.png,{'ab'[learned % 2]},p{learned}")
    assert cnl.evaluate(run, patients)["count"] == run.metrics["count"]


@pytest.mark.usefixtures("small_backbones")
def test_no_advice_is_to_relabel_a_test_image(write_folders, cli):
    write_folders(Path("set/train"), per_class=20, side=48, noise=5)
    write_folders(Path("set/test"), per_class=10, side=48, noise=5, seed=1)
    Path("set/train/down/001.png").rename("set/train/across/wrong-in-train.png")
    Path("set/test/down/001.png").rename("set/test/across/wrong-in-test.png")
    run = cnl.fit("set", out="run")
    suspects = [suspect.path for suspect in run.record.findings.suspect_labels]
    assert suspects == ["train/across/wrong-in-train.png"]
    assert "wrong-in-test.png is labelled" not in page_text(run)
    told = [line for line in cli("check", "set").out.splitlines() if "wrong-in" in line]
    assert ["looks like" in line for line in told] == [True, False]


def test_validation_that_disagrees_with_the_test_set_is_said_beside_it(stripes, cli):
    (hard, labels), (easy, few) = stripes(60, side=8, noise=300), stripes(4, side=8, noise=5)
    np.savez("set.npz", x_train=hard, y_train=labels, x_test=easy, y_test=few)
    text = cli(
        "fit",
        "set.npz",
        "--model=mlp",
        "--epochs=5",
        "--set=folds=3",
        "--set=use_val=true",
        "--out=run",
    ).out
    held_out = cnl.open_run("run").held_out
    said = f"Validation on 180 other images gave {held_out['accuracy']:.1%}"
    assert said in text
    assert "by luck" in text
    assert said in page_text("run").partition("What to do next")[0]


def test_an_ensemble_of_runs_is_calibrated_as_one_that_fit_makes(stripes):
    data = cnl.load_data(stripes(700, side=8, noise=200))
    recipes = [
        {"model": "lenet", "widths": [2], "kernels": [3], "hidden": [n], "steps": 25}
        for n in (3, 4, 5, 6, 64)
    ]
    run, whole = (
        cnl.ensemble(cnl.fit(data, r) for r in recipes),
        cnl.fit(data, {"members": recipes}),
    )
    confidence = run.model.probabilities(data.test.images).amax(1).mean()
    assert confidence == pytest.approx(run.metrics["accuracy"], abs=0.06)
    assert run.model.temperature != 1
    torch.testing.assert_close(run.model.temperature, whole.model.temperature, rtol=0.1, atol=0)


def test_figures_on_too_few_images_give_way_to_the_command_that_makes_them(stripes, tiny):
    few, enough = (cnl.fit(stripes(n), **tiny, out=f"run{n}") for n in (12, 200))
    assert "Confidence of at least" not in page_text(few)
    assert "convnetlab attack" in page_text(few)
    assert not {"robustness", "thresholds"} & few.figures().keys()
    assert "Confidence of at least" in page_text(enough)
    assert {"robustness", "thresholds"} <= enough.figures().keys()


@pytest.mark.usefixtures("small_backbones")
def test_two_images_a_class_are_told_what_cannot_be_known(write_folders, cli):
    outcome = cli("fit", write_folders(Path("set"), per_class=2, side=64))
    assert "of 0 held-out" not in outcome.err
    assert "too few errors" not in outcome.err
    assert "not calibrated" in page_text("runs/set")
    assert "not that it is good" in outcome.out
    low = binomtest(3, 3).proportion_ci(method="wilson").low
    assert cnl.open_run("runs/set").metrics["interval"][0] <= low + 1e-9


def test_a_run_knows_its_groups_by_name_in_other_data(patients, blobs, write_images):
    run = cnl.fit(patients, **MEMORISER)
    later = write_images("later", {f"{n}.png": one for n, one in enumerate(blobs(30, seed=7))})
    rows = (f"{n}.png,{'ab'[n // 3 % 2]},p{n // 3}" for n in range(30))
    (later / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))
    assert cnl.evaluate(run, later)["count"] == 3 * run.metrics["groups"]


@pytest.mark.parametrize("reading", [{"image_size": 12}, {"image_size": 20, "resize": "crop"}])
def test_copies_are_known_however_the_run_reads_its_files(meaningless, reading):
    run = cnl.fit(cnl.load_data(meaningless, **reading), **MEMORISER)
    for path in meaningless.glob("*/*"):
        ImageOps.mirror(Image.open(path)).resize((60, 36)).save(path)
    assert cnl.evaluate(run, meaningless)["count"] == run.metrics["count"]
