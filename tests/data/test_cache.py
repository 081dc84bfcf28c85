import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import convnetlab as cnl
from convnetlab.data import chunked
from convnetlab.data.decoding import bulk


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that get decoded."""
    names, decode = [], bulk.decode
    monkeypatch.setattr(bulk, "decode", lambda path, f: names.append(path.name) or decode(path, f))
    return names


@pytest.fixture
def folder(tmp_path, write_folders):
    return write_folders(tmp_path / "set")


def content(data):
    splits = [(s.names, s.labels.tolist(), s.images.tolist()) for _, s in data.items()]
    return data.format, data.classes, data.skipped, splits


def uncached(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CONVNETLAB_CACHE_GB", "0")
        return content(cnl.load_data(folder))


def test_a_second_load_decodes_nothing(folder, decoded):
    (folder / "down" / "broken.png").write_text("no image")
    first = content(cnl.load_data(folder))
    decoded.clear()
    assert content(cnl.load_data(folder)) == first
    assert not decoded


def test_changed_added_moved_and_removed_files_are_noticed(folder, decoded, monkeypatch):
    cnl.load_data(folder)
    changed = folder / "across" / "000.png"
    times = changed.stat()
    Image.new("RGB", (16, 16), "red").save(changed)
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))
    Image.new("RGB", (16, 16), "blue").save(folder / "down" / "new.png")
    (folder / "plain" / "002.png").unlink()
    (folder / "plain" / "005.png").rename(folder / "down" / "005.png")
    decoded.clear()
    found = content(cnl.load_data(folder))
    assert sorted(decoded) == ["000.png", "005.png", "new.png"]
    assert found == uncached(folder, monkeypatch)


def test_new_files_can_change_the_format_of_the_others(tmp_path, monkeypatch):
    for number in range(12):
        (tmp_path / "set" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        grey = np.full((4, 4), 300 * number, np.uint16)
        Image.fromarray(grey).save(f"set/{'ab'[number % 2]}/{number}.png")
    assert cnl.load_data("set").format.value_range == (0, 4095)
    for number in range(8):
        Image.fromarray(np.full((4, 4), 60000 + number, np.uint16)).save(
            f"set/a/bright{number}.png"
        )
        Image.new("RGB", (4, 4), (255, 30 * number, 0)).save(f"set/a/red{number}.png")
    data = cnl.load_data("set")
    assert (data.format.value_range, data.format.channels) == ((0, 65535), 3)
    assert content(data) == uncached("set", monkeypatch)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: bytes(999) + b[999:], lambda b: b[::-1]],
)
def test_a_damaged_entry_is_made_again(folder, tmp_path, damage):
    first = content(cnl.load_data(folder))
    [entry] = (tmp_path / "cache").rglob("*.cache")
    entry.write_bytes(damage(entry.read_bytes()))
    assert content(cnl.load_data(folder)) == first


def test_the_cache_may_be_deleted_in_use_and_is_not_changed_through_the_data(folder, tmp_path):
    first = content(cnl.load_data(folder))
    cnl.load_data(folder).train.images[1:3] = 0
    held = cnl.load_data(folder)
    shutil.rmtree(tmp_path / "cache")
    assert content(held) == content(cnl.load_data(folder)) == first


def test_what_was_used_longest_ago_makes_room(folder, tmp_path, monkeypatch, decoded):
    monkeypatch.setenv("CONVNETLAB_CACHE_GB", "0.00011")  # two entries, and the miniatures of both
    for size in (15, 16, 15, 17, 500):
        cnl.load_data(folder, image_size=size)
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.cache")) <= 110_000
    for size, is_kept in ((15, True), (16, False)):
        decoded.clear()
        cnl.load_data(folder, image_size=size)
        assert (not decoded) == is_kept


def test_a_cache_that_cannot_be_written_is_done_without(folder, tmp_path):
    (tmp_path / "cache").write_text("a file in its place")
    assert len(cnl.load_data(folder).test) == 6


def test_a_set_that_is_kept_out_of_memory_trains_to_the_same_weights(folder, tiny, monkeypatch):
    monkeypatch.setenv("CONVNETLAB_CACHE_GB", "0")
    wanted = cnl.fit(folder, **tiny, size=12).model.state_dict()
    monkeypatch.setattr(chunked, "LARGEST_IN_MEMORY", 100)
    monkeypatch.setattr(chunked, "_CHUNK_BYTES", 2000)
    torch.testing.assert_close(
        cnl.fit(folder, **tiny, size=12).model.state_dict(), wanted, rtol=0, atol=0
    )


def test_a_file_that_failed_for_a_passing_cause_is_tried_again(folder, monkeypatch):
    open_image = Image.open

    def failing(path, **options):
        if path.name == "000.png":
            raise OSError(5, "Input/output error")
        return open_image(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", failing)
        assert cnl.load_data(folder).skipped
    assert not cnl.load_data(folder).skipped


def test_only_its_own_files_are_deleted(folder, tmp_path, monkeypatch):
    (shelf := tmp_path / "cache/images").mkdir(parents=True)
    for name in ("film.part", "mine.cache"):
        (shelf / name).write_bytes(bytes(10**5))
        os.utime(shelf / name, (0, 0))
    monkeypatch.setenv("CONVNETLAB_CACHE_GB", "0.00005")
    cnl.load_data(folder)
    assert len(list(shelf.iterdir())) == 3


def test_it_is_refreshed_where_a_mapped_file_cannot_be_deleted(folder, decoded, monkeypatch):
    """As on Windows."""
    held, (entry,) = cnl.load_data(folder), (folder.parent / "cache").rglob("*.cache")

    def refusing(operation):
        def refuse(*paths, **options):
            if entry in paths:
                raise PermissionError(13, "The file is in use")
            return operation(*paths, **options)

        return refuse

    for name in ("unlink", "replace"):
        monkeypatch.setattr(type(entry), name, refusing(getattr(type(entry), name)))
    Image.new("RGB", (16, 16), "blue").save(folder / "down" / "new.png")
    changed = content(cnl.load_data(folder))
    decoded.clear()
    assert content(cnl.load_data(folder)) == changed != content(held)
    assert not decoded


def test_at_another_size_too_only_new_files_are_decoded(folder, decoded, monkeypatch):
    cnl.load_data(folder, image_size=20)
    Image.new("RGB", (16, 16), "blue").save(folder / "down" / "new.png")
    decoded.clear()
    found = content(cnl.load_data(folder, image_size=20))
    assert set(decoded) == {"new.png"}
    monkeypatch.setenv("CONVNETLAB_CACHE_GB", "0")
    assert found == content(cnl.load_data(folder, image_size=20))
