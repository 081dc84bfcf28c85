import shutil
import unicodedata

import pytest
import torch

import convnetlab as cnl


def labels_by_name(images):
    return {n: images.classes[k] for n, k in zip(images.names, images.labels.tolist(), strict=True)}


def test_each_image_has_its_folders_label_and_its_own_pixels(photos):
    data = cnl.load_data(photos)
    assert len({name for _, images in data.items() for name in images.names}) == 90
    for _, images in data.items():
        assert all(name.startswith(f"{label}/") for name, label in labels_by_name(images).items())
        assert torch.equal(images.images[3], cnl.read_image(photos / images.names[3]))


@pytest.mark.parametrize("held_out", ["test", "val", "Validation", "valid"])
def test_the_only_held_out_folder_is_the_test_set(tmp_path, write_folders, held_out):
    write_folders(tmp_path / "set" / "Training")
    write_folders(tmp_path / "set" / held_out, per_class=2, seed=1)
    data = cnl.load_data("set")
    assert [name.split("/")[0] for name in data.test.names] == [held_out] * 6
    assert len(data.pool) == 30
    assert data.val.class_counts().all()


def test_three_given_splits_are_kept(tmp_path, write_folders):
    for seed, split in enumerate(["train", "val", "test"]):
        write_folders(tmp_path / "set" / split, per_class=2 + seed, seed=seed)
    assert [len(images) for _, images in cnl.load_data("set").items()] == [6, 9, 12]


def test_classes_are_matched_by_name(tmp_path, write_folders):
    for seed, split in enumerate(["train", "test"]):
        root = write_folders(tmp_path / "set" / split, seed=seed)
        for old, new in {"across": "1", "down": "10", "plain": "2"}.items():
            (root / old).rename(root / new)
    shutil.rmtree(tmp_path / "set/test/1")
    data = cnl.load_data("set")
    assert data.classes == ("1", "2", "10")
    assert all(name.split("/")[1] == label for name, label in labels_by_name(data.test).items())


def test_wrappers_subfolders_and_clutter_change_nothing(tmp_path, photos):
    root = shutil.copytree(photos, tmp_path / "download" / "unpacked")
    shutil.copytree(root / "down", root / ".ipynb_checkpoints")
    shutil.copytree(root / "down", root.parent / "__MACOSX" / "down")
    for clutter in ["._000.png", ".DS_Store", "Thumbs.db"]:
        (root / "across" / clutter).write_text("x")
    (root / "plain").rename(root / "batch")
    shutil.move(root / "batch", root / "plain" / "batch")
    data, clean = cnl.load_data("download"), cnl.load_data(photos)
    assert (data.classes, data.skipped) == (clean.classes, {})
    assert torch.equal(data.test.images, clean.test.images)


def test_accents_have_one_spelling(tmp_path, write_folders):
    for seed, (split, form) in enumerate([("train", "NFC"), ("test", "NFD")]):
        root = write_folders(tmp_path / "set" / split, seed=seed)
        (root / "plain").rename(root / unicodedata.normalize(form, "été"))
    assert cnl.load_data("set").classes == ("across", "down", "été")


def test_an_unreadable_file_is_left_out_and_named(tmp_path, write_folders, capsys):
    (write_folders(tmp_path / "set") / "down" / "bad.png").touch()
    data = cnl.load_data("set")
    assert data.skipped == {"down/bad.png": "the file is empty"}
    assert sum(len(images) for _, images in data.items()) == 30
    assert "down/bad.png" in capsys.readouterr().err


def test_a_class_of_one_image_is_named(tmp_path, write_folders, capsys):
    root = write_folders(tmp_path / "set")
    for path in sorted((root / "down").iterdir())[1:]:
        path.unlink()
    assert cnl.load_data("set").train.class_counts()[1] == 1
    assert "no test images of 'down'" in capsys.readouterr().err


def test_a_class_may_end_like_a_split(tmp_path, write_folders):
    root = write_folders(tmp_path / "set")
    shutil.move(root / "plain", root / "steam_train" / "old")
    assert cnl.load_data(root).classes == ("across", "down", "steam_train")


def test_a_table_beside_class_folders_is_never_dropped_in_silence(tmp_path, write_folders, capsys):
    table = write_folders(tmp_path / "set") / "labels.csv"
    table.write_bytes("file,label\n000.png,café\n".encode("cp1252"))
    with pytest.raises(cnl.InputError, match="not UTF-8"):
        cnl.load_data("set")
    table.write_text("image_id,dx\n000,mole\n")
    assert len(cnl.load_data("set").classes) == 3
    assert "--column" in capsys.readouterr().err


@pytest.mark.parametrize("names", [("train_dir", "test_dir"), ("train2017", "val2017")])
def test_split_folders_may_carry_a_suffix(tmp_path, write_folders, names):
    for seed, name in enumerate(names):
        write_folders(tmp_path / "set" / name, seed=seed)
    assert len(cnl.load_data("set").test) == 30
