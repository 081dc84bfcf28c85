import io
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.datasets import load_digits

import convnetlab as cnl
from convnetlab.data.grouping import copies, graph, sketches
from convnetlab.data.loading import ReadOptions, load_unchecked


def scenes(count, side=64, seed=0):
    """Random pictures with structure at every scale, as photos have."""
    noise = np.random.default_rng(seed).normal(size=(count, side, side, 3))
    layers = (gaussian_filter(noise, (0, width, width, 0)) * width for width in (1, 3, 8))
    return (128 + 100 * sum(layers)).clip(0, 255).astype(np.uint8)


def degraded(picture, scale, quality):
    image, file = Image.fromarray(picture), io.BytesIO()
    image.resize([round(scale * side) for side in image.size]).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file).resize(image.size, Image.Resampling.BILINEAR))


def sets_of(source, column, **options):
    """The sets of names that share a value in a column."""
    found = defaultdict(list)
    for _, images in load_unchecked(source, ReadOptions(**options))[0].items():
        for name, key in zip(images.names, getattr(images, column).tolist(), strict=True):
            found[key].append(int(name) if name.isdecimal() else name)
    return {tuple(sorted(names)) for names in found.values()}


def families(pictures, labels=None, column="duplicate_ids"):
    labels = np.arange(len(pictures)) % 2 if labels is None else labels
    return sets_of((np.stack(pictures), labels), column)


def sides_of_groups(data, group_of):
    """For each true group, the splits in which its images lie."""
    sides = defaultdict(set)
    for split, images in data.items():
        for name in images.names:
            sides[group_of(name)].add(split)
    return list(sides.values())


EDITS = {
    "mirrored": ImageOps.mirror,
    "upside down": ImageOps.flip,
    "turned": lambda image: image.rotate(90),
    "tilted": lambda image: image.rotate(8, Image.Resampling.BILINEAR),
    "cropped": lambda image: image.crop((9, 2, 62, 55)).resize(image.size),
    "cropped and mirrored": lambda i: ImageOps.mirror(i.crop((0, 8, 56, 64))).resize(i.size),
    "shifted": lambda image: image.rotate(0, translate=(6, -5)),
    "letterboxed": lambda image: ImageOps.pad(image, (84, 64)).resize(image.size),
    "dimmed": lambda image: image.point(lambda value: 0.6 * value),
    "of another gamma": lambda image: image.point(lambda value: 255 * (value / 255) ** 0.7),
    "grey": lambda image: image.convert("L").convert("RGB"),
    "with channels swapped": lambda image: Image.merge("RGB", image.split()[::-1]),
}


@pytest.fixture(params=["in full", "through cells"])
def either_search(request, monkeypatch):
    if request.param == "through cells":
        monkeypatch.setattr(graph, "_MOST_COMPARED_IN_FULL", 0)
        monkeypatch.setattr(graph, "_CELL", 16)
        monkeypatch.setattr(graph, "_LARGEST_CELL", 128)
        monkeypatch.setattr(copies, "_ALWAYS_EVERY_VIEW", 0)


@pytest.mark.usefixtures("either_search")
def test_resized_and_recompressed_copies_are_found_and_nothing_else():
    originals, ways = scenes(200), [(0.5, 90), (0.75, 60), (1, 40), (2, 75)] * 5
    planted = [degraded(picture, *way) for picture, way in zip(originals, ways, strict=False)]
    found = {family for family in families([*originals, *planted]) if len(family) > 1}
    assert found == {(row, 200 + row) for row in range(20)}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_copies_are_found_and_nothing_else(edit):
    originals = scenes(100)
    planted = [np.asarray(EDITS[edit](Image.fromarray(picture))) for picture in originals[:10]]
    found = {family for family in families([*originals, *planted]) if len(family) > 1}
    assert found == {(row, 100 + row) for row in range(10)}


def test_a_large_set_is_searched_for_crops_if_a_sample_shows_some(monkeypatch):
    monkeypatch.setattr(copies, "_ALWAYS_EVERY_VIEW", 0)
    originals = scenes(150)
    planted = [np.asarray(EDITS["cropped"](Image.fromarray(picture))) for picture in originals[:50]]
    assert families([*originals, *planted]) >= {(row, 150 + row) for row in range(50)}


def test_many_crops_of_each_picture_are_one_family():
    rng, crops = np.random.default_rng(0), []
    for picture in scenes(20).repeat(12, 0):
        left, top, side = *rng.integers(0, 10, 2), rng.integers(50, 55)
        crops.append(
            Image.fromarray(picture).crop((left, top, left + side, top + side)).resize((48, 48))
        )
    wanted = {tuple(range(start, start + 12)) for start in range(0, 240, 12)}
    assert families(crops, np.arange(240) // 120) == wanted


def test_many_copies_of_one_picture_are_one_family():
    first, *others = scenes(200)
    planted = [degraded(first, scale, q) for scale in (0.6, 0.8, 1, 1.5) for q in range(50, 95)]
    assert tuple(range(180)) in families([*planted, *others], np.arange(379) // 300)


@pytest.mark.parametrize(("side", "fewest"), [(8, 1797), (32, 1785)])
def test_digits_are_not_lumped_together(side, fewest):
    digits = load_digits()
    images = (Image.fromarray((digit * 15).astype(np.uint8)) for digit in digits.images)
    pictures = [np.asarray(image.resize((side, side))) for image in images]
    assert len(families(pictures, digits.target, "group_ids")) >= fewest


def test_textures_under_one_light_are_not_lumped_together():
    light = np.linspace(40, 200, 64)[:, None, None]
    grain = np.random.default_rng(0).normal(0, 6, (100, 64, 64, 1))
    assert len(families(list((light + grain).astype(np.uint8)), column="group_ids")) == 100


@pytest.mark.parametrize("noise", [0, 3, 20])
def test_parts_under_a_fixed_camera_are_not_lumped_together(noise, write_images):
    rng = np.random.default_rng(0)
    parts = (scenes(1) + rng.normal(0, noise, (120, 64, 64, 3))).clip(0, 255).astype(np.uint8)
    for number, part in enumerate(parts):
        top, left = rng.integers(0, 60, 2)
        part[top : top + 1 + 3 * (number % 2), left : left + 2] = 0
    names = [f"{('good', 'bad')[n % 2]}/line1_{n:03}.png" for n in range(120)]
    assert (
        len(sets_of(write_images("set", dict(zip(names, parts, strict=True))), "group_ids")) >= 114
    )


def test_a_split_keeps_resized_copies_together(tmp_path):
    for number, picture in enumerate(scenes(40)):
        (folder := tmp_path / "set" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{number}.png")
        Image.fromarray(picture).resize((100, 100)).save(folder / f"{number}.jpg")
    for _, images in cnl.load_data("set").items():
        stems = [name.partition(".")[0] for name in images.names]
        assert len(stems) == 2 * len(set(stems)) > 0


@pytest.fixture
def frames(blobs):
    def frames(tracks, length, shared=0.55):
        """Those of a track have so much in common. At the default, likeness alone cannot tell."""
        looks, own = blobs(tracks).repeat(length, 0), blobs(tracks * length, seed=1)
        return (shared * looks + (1 - shared) * own).astype(np.uint8)

    return frames


NAMES = {
    "track and frame": lambda track, frame: f"{track // 2:05}_{frame:05}.png",
    "words and numbers": lambda track, frame: f"clip{track}-frame{frame}-small.png",
    "a folder each": lambda track, frame: f"video {track}/{frame}.png",
    "one count through all": lambda track, frame: f"IMG_{8 * track + frame}.png",
}


@pytest.mark.parametrize("naming", NAMES)
def test_tracks_are_found_from_names_and_stay_on_one_side(naming, frames, write_images):
    tracks = {f"{'ab'[n // 8 % 2]}/{NAMES[naming](n // 8, n % 8)}": n // 8 for n in range(240)}
    data = cnl.load_data(write_images("set", dict(zip(tracks, frames(30, 8), strict=True))))
    assert sum(len(sides) > 1 for sides in sides_of_groups(data, tracks.get)) <= (
        naming[:3] == "one"
    )
    assert len(torch.cat([data.pool.group_ids, data.test.group_ids]).unique()) >= 20


@pytest.mark.parametrize("naming", NAMES)
def test_such_names_alone_make_no_groups(naming, blobs, write_images):
    names = [f"{'ab'[n // 8 % 2]}/{NAMES[naming](n // 8, n % 8)}" for n in range(240)]
    folder = write_images("set", dict(zip(names, blobs(240), strict=True)))
    assert len(sets_of(folder, "group_ids")) == 240


def test_a_subject_in_several_classes_is_one_group(frames, write_images):
    names = [f"{'ab'[n % 2]}/subject{n // 12}_{n % 12}.png" for n in range(240)]
    folder = write_images("set", dict(zip(names, frames(20, 12), strict=True)))
    assert {len(group) for group in sets_of(folder, "group_ids")} == {12}


def test_kinds_within_a_class_are_no_groups(frames, write_images):
    kinds = ["dog/poodle", "dog/beagle", "dog/pug", "cat/siamese", "cat/persian", "cat/manx"]
    numbers = np.random.default_rng(0).permutation(180)
    names = [f"{kinds[row // 30]}_{number}.png" for row, number in enumerate(numbers)]
    data = cnl.load_data(
        write_images("set", dict(zip(names, frames(6, 30, shared=0.42), strict=True)))
    )
    assert all("train" in sides for sides in sides_of_groups(data, lambda n: n.split("_")[0]))


def test_bursts_are_found_from_the_cameras_clock(frames, tmp_path):
    names = {}
    for row, frame in enumerate(frames(30, 4, shared=0.6)):
        exif = Image.Exif()
        time = f"2020:05:01 10:{row // 4:02}:{row % 4:02}"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
        name = f"{'ab'[row // 4 % 2]}/{hash((row, 0.5)):x}.jpg"
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(tmp_path / "set" / name, exif=exif, quality=95)
        names[name] = row // 4
    assert all(len(sides) == 1 for sides in sides_of_groups(cnl.load_data("set"), names.get))


@pytest.mark.parametrize(("tracks", "length"), [(40, 5), (10, 60)])
def test_tracks_are_found_from_likeness_alone(frames, tracks, length):
    order = np.random.default_rng(0).permutation(tracks * length)
    data = cnl.load_data((frames(tracks, length, shared=0.75)[order], order // length % 2))
    sides = sides_of_groups(data, lambda name: order[int(name)] // length)
    assert all(len(own) == 1 for own in sides)


def test_roboflows_names_mark_copies_however_they_look(blobs, write_images):
    names = [f"{'ab'[n // 3 % 2]}/{n // 3}_jpg.rf.{n:032x}.png" for n in range(90)]
    folder = write_images("set", dict(zip(names, blobs(90, side=8), strict=True)))
    assert {len(family) for family in sets_of(folder, "duplicate_ids")} == {3}


@pytest.mark.parametrize("pattern", [r"^p(\d+)", r"p\d+", r"^[^/]+/(p\d+)_"])
def test_a_pattern_declares_groups(pattern, blobs, write_images):
    names = [f"class {n % 2}/p{n // 6}_{n}.png" for n in range(120)]
    folder = write_images("set", dict(zip(names, blobs(120), strict=True)))
    data = cnl.load_data(folder, group_by=pattern)
    assert all(len(s) == 1 for s in sides_of_groups(data, lambda n: n.split("/")[1].split("_")[0]))
    assert "120 of the 120 images come in 20 groups" in data.grouping


def test_declared_groups_take_the_place_of_found_ones(frames, write_images):
    names = [f"{'ab'[n // 8 % 2]}/{n // 8}_{n % 8}.png" for n in range(160)]
    folder = write_images("set", dict(zip(names, frames(20, 8), strict=True)))
    assert len(sets_of(folder, "group_ids")) == 20
    assert len(sets_of(folder, "group_ids", group_by=".*")) == 160


@pytest.mark.parametrize(("pattern", "cause"), [("(", "regular expression"), ("xyz", "none of")])
def test_a_useless_pattern_is_refused(photos, pattern, cause):
    with pytest.raises(cnl.InputError, match=cause):
        cnl.load_data(photos, group_by=pattern)


@pytest.mark.usefixtures("either_search")
def test_the_nearest_points_are_those_of_a_full_search():
    points = torch.nn.functional.normalize(torch.randn(500, 20))
    queries = torch.nn.functional.normalize(points + 0.02 * torch.randn(500, 20))
    similarities, rows = graph.nearest(queries, points, 2)
    assert (rows[:, 0] == (queries @ points.T).argmax(1)).double().mean() > 0.99
    torch.testing.assert_close(similarities, (queries[:, None] * points[rows]).sum(2))


@pytest.mark.parametrize("kind", ["stripes", "squares"])
def test_plain_patterns_with_noise_of_their_own_are_new_to_each_other(kind, tiny):
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    images = rng.normal(100, 12, (400, 32, 32))
    for image, label in zip(images, labels, strict=True):
        if kind == "stripes":
            wave = np.sin(np.arange(32) * rng.choice([0.4, 0.6, 1]) + rng.uniform(0, 7))
            image += 50 * (wave if label else wave[:, None])
        else:
            top, left = rng.integers(0, 20, 2)
            image[top : top + 8 + 4 * label, left : left + 8] += 100
    images = images.clip(0, 255).astype(np.uint8)
    assert len(families(images, labels, "group_ids")) >= 390
    run = cnl.fit((images[:200], labels[:200]), **tiny)
    assert cnl.evaluate(run, (images[200:], labels[200:]))["count"] >= 185


@given(st.lists(st.tuples(st.integers(0, 59), st.integers(0, 59)), min_size=1, max_size=80))
def test_components_are_those_of_scipy(links):
    matrix = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(60, 60))
    numbers = connected_components(matrix, directed=False)[1].tolist()
    assert graph.components(60, torch.tensor(links)).tolist() == list(map(numbers.index, numbers))


def test_several_products_with_rare_flaws_are_not_lumped_together():
    rng, labels = np.random.default_rng(0), np.arange(180) % 12 == 0
    parts = scenes(3, side=68).repeat(60, 0) + rng.normal(0, 2, (180, 68, 68, 3))
    parts[labels, 30:33, 30:33] = 0
    shots = [
        p[y : y + 64, x : x + 64]
        for p, (y, x) in zip(parts, rng.integers(0, 3, (180, 2)), strict=True)
    ]
    assert len(families(np.clip(shots, 0, 255).astype(np.uint8), labels, "group_ids")) >= 150


def test_a_class_that_is_one_video_is_named(frames):
    data = cnl.load_data((frames(2, 40, shared=0.75), ["cat"] * 40 + ["dog"] * 40))
    assert "cat, dog look like shots of one scene" in data.grouping


def test_a_video_whose_label_changes_is_one_group(frames, write_images):
    videos = {f"{'ab'[(n % 30 < 18) ^ n // 30 % 2]}/IMG_{n}.png": n // 30 for n in range(360)}
    images = dict(zip(videos, frames(12, 30, shared=0.7), strict=True))
    data = cnl.load_data(write_images("set", images))
    assert all(len(sides) == 1 for sides in sides_of_groups(data, videos.get))


def test_other_photos_beside_tracks_stay_apart(frames, blobs, write_images):
    images = {
        f"{'ab'[n // 8 % 2]}/{n // 8}_{n % 8}.png": one for n, one in enumerate(frames(20, 8))
    }
    images |= {f"{'ab'[n % 2]}/cam2_{n}.png": one for n, one in enumerate(blobs(60, seed=9))}
    assert len(sets_of(write_images("set", images), "group_ids")) >= 75


def test_the_sketch_of_a_turned_image_follows_from_its_own():
    images = torch.from_numpy(scenes(2, side=32)).movedim(3, 1)
    turns = [one.rot90(k, (2, 3)) for one in (images, images.flip(3)) for k in range(4)]
    wanted = torch.stack([sketches.sketch(one, sketches.FINE) for one in turns], 1)
    best = (wanted @ sketches.turned(wanted[:, 0]).mT).amax(2)
    torch.testing.assert_close(best, torch.ones(2, 8))
