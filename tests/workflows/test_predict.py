import shutil

import pytest
import torch
from PIL import Image

import convnetlab as cnl


def test_files_and_arrays_get_the_same_predictions(stored_run, photos):
    paths = sorted((photos / "down").iterdir())
    by_folder = cnl.predict(stored_run, photos / "down")
    assert [(row["path"], row["label"]) for row in by_folder] == [(str(p), "down") for p in paths]
    images = torch.stack([cnl.read_image(path) for path in paths])
    for other in (paths, images, images / 255, images.permute(0, 2, 3, 1).numpy(), list(images)):
        found = cnl.predict(stored_run, other)
        assert [row["confidence"] for row in found] == [row["confidence"] for row in by_folder]
    assert cnl.predict(stored_run, images[0])[0]["label"] == "down"


def test_a_broken_file_in_a_folder_is_left_out_but_one_that_is_named_is_an_error(
    stored_run, photos, tmp_path, capsys
):
    (shutil.copytree(photos / "down", tmp_path / "new") / "bad.png").touch()
    assert len(cnl.predict(stored_run, "new")) == 30
    assert "bad.png" in capsys.readouterr().err
    with pytest.raises(cnl.InputError, match=r"bad\.png"):
        cnl.predict(stored_run, "new/bad.png")


def test_evaluating_on_the_runs_own_data_gives_its_test_score(stored_run, photos):
    for model in (stored_run, cnl.load(stored_run)):
        assert cnl.evaluate(model, photos) == cnl.open_run(stored_run).metrics


def test_seen_images_are_known_in_other_forms_or_the_data_is_refused(
    stripes, tiny, stored_run, photos
):
    images, labels = stripes(10)
    run = cnl.fit((images[..., 0], labels), **tiny)
    assert (
        cnl.evaluate(run, (images[..., :1].repeat(3, 3), labels))["count"] == run.metrics["count"]
    )
    with pytest.raises(cnl.InputError, match="another size"):
        cnl.evaluate(stored_run, cnl.load_data(photos, image_size=12))


def test_a_grey_model_reads_arrays_on_its_own_scale_whatever_else_is_in_them(stripes, tiny):
    images, labels = stripes(10)
    standardised = images[..., 0] / 64 - 2
    run, calm = cnl.fit((standardised, labels), **tiny), standardised[:1].clip(0, 1)
    [alone], together = cnl.predict(run, calm), cnl.predict(run, [calm[0], standardised[1]])
    assert alone["confidence"] == pytest.approx(together[0]["confidence"], abs=1e-4)
    assert len(cnl.predict(run, standardised[0, :, :, None])) == 1
    with pytest.raises(cnl.InputError, match="three grey ones"):
        cnl.predict(run, standardised[:3])


def test_new_data_is_scored_whole_and_by_class_name(stored_run, tmp_path, write_folders):
    root = write_folders(tmp_path / "new", seed=5)
    shutil.rmtree(root / "across")
    shutil.rmtree(root / "plain")
    found = cnl.evaluate(stored_run, root)
    assert (found["count"], found["accuracy"]) == (10, 1)
    shutil.copytree(root / "down", root / "dwon")
    with pytest.raises(cnl.InputError, match="Did you mean 'down'"):
        cnl.evaluate(stored_run, root)


def test_leaks_in_a_given_split_are_counted_and_scored_apart(stripes, tiny):
    (train, labels), (test, test_labels) = stripes(20), stripes(4, seed=1)
    test[:3] = train[:3]
    run = cnl.fit(
        {"x_train": train, "y_train": labels, "x_test": test, "y_test": test_labels}, **tiny
    )
    right = run.evidence.test.outputs.argmax(1) == run.evidence.test.labels
    assert run.metrics["leaks"] == {
        "count": 3,
        "accuracy_without": right[3:].double().mean().item(),
    }


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "CMYK"])
def test_a_pillow_image_gets_the_one_prediction_of_its_file(stored_run, photos, mode):
    picture = Image.open(next((photos / "down").iterdir())).resize((30, 20)).convert(mode)
    picture.save("picture.tif")
    [wanted], [found] = cnl.predict(stored_run, "picture.tif"), cnl.predict(stored_run, picture)
    assert found == wanted | {"path": "0"}
    assert len(cnl.predict(stored_run, [picture, picture.resize((9, 50))])) == 2


def test_files_that_are_passed_over_are_named(stored_run, photos, tmp_path, capsys):
    (shutil.copytree(photos / "down", tmp_path / "new") / "scan.dcm").write_bytes(b"DICM")
    assert len(cnl.predict(stored_run, "new")) == 30
    assert "scan.dcm" in capsys.readouterr().err


def test_one_array_of_four_bands_is_not_taken_for_many_images(stored_run):
    with pytest.raises(cnl.InputError, match="4 bands"):
        cnl.predict(stored_run, torch.zeros(16, 16, 4).numpy())
