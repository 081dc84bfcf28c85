"""The file and the group that a table gives each row."""

from pathlib import Path

import pytest

import convnetlab as cnl
from convnetlab.data.readers.sources import ReadContext, read_source

FILES = [f"{('cat', 'dog')[n % 2]}/{n}.png" for n in range(20)]


def touch(*names):
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).touch()


def table(header, rows, name="labels.csv"):
    Path("set", name).write_text("\n".join([header, *(",".join(row) for row in rows)]), "utf-8")
    return Path("set", name).absolute()


def groups(source, **columns):
    return {
        example.name: example.group
        for example in read_source(source, ReadContext(columns)).examples
    }


@pytest.mark.parametrize("home", ["", "flat"])
@pytest.mark.parametrize("namesake", ["unlabelled/4.png", "backup/cat/4.png"])
@pytest.mark.parametrize(
    "cell", ["{here}/{path}", "/old/{path}", "C:\\old\\{path}", "{path}", "{name}"]
)
def test_a_namesake_does_not_stand_in_for_a_missing_file(cell, namesake, home):
    files = [f"img/{Path(file).name}" for file in FILES] if home else FILES
    touch(*files[:4], *files[5:], namesake)
    cells = [cell.format(here=Path("set").absolute(), path=f, name=Path(f).name) for f in files]
    listing = read_source(
        table("path,label", zip(cells, ["cat", "dog"] * 10, strict=True)), ReadContext()
    )
    assert {example.name for example in listing.examples} == set(files) - {files[4]}
    [reason] = listing.skipped.values()
    assert reason.startswith("there is no such file (labels.csv, line 6)")


@pytest.mark.parametrize(
    "place",
    [
        lambda n: f"p{n}",
        lambda n: "first" if n < 17 else "second",
        lambda n: ("cat", "dog")[n % 2] if n else "guinea_pig",
    ],
)
@pytest.mark.parametrize("start", ["", "/old/all/"])
def test_loose_names_are_found_in_any_tidy_layout(place, start):
    touch(*(f"{place(n)}/{n}.png" for n in range(20)))
    rows = [(f"{start}{n}.png", ("cat", "dog")[n % 2] if n else "guinea pig") for n in range(20)]
    assert len(read_source(table("path,label", rows), ReadContext()).examples) == 20


@pytest.mark.parametrize("split", ["", "train"])
@pytest.mark.parametrize("filled", [{0, 10}, set(range(20)) - {1}])
def test_blank_groups_are_refused_and_named(filled, split):
    touch(*FILES)
    rows = [(f, f[:3], f"p{n // 10}" * (n in filled), split) for n, f in enumerate(FILES)]
    source = table("file,label,patient,split", rows)
    with pytest.raises(cnl.InputError, match=r"blank .* dog/1.png \(line 3\)"):
        cnl.load_data(source)
    assert set(groups(source, group="").values()) == {None}


def test_a_few_blank_groups_in_a_given_split_are_named(capsys):
    touch(*FILES)
    rows = [
        (f, f[:3], f"p{n}" * (n > 0), "test" if n > 15 else "train") for n, f in enumerate(FILES)
    ]
    assert len(groups(table("file,label,patient,split", rows))) == 20
    assert "cat/0.png" in capsys.readouterr().err


def test_a_file_cannot_be_in_two_groups():
    touch(*FILES)
    rows = [(file, file[:3], "p") for file in FILES]
    with pytest.raises(cnl.InputError, match=r"line 22: cat/0\.png .* another group"):
        cnl.load_data(table("file,label,patient", [*rows, (FILES[0], "cat", "q")]))


def test_groups_that_look_alike_are_one():
    touch(*FILES)
    rows = [(file, file[:3], "p\u00a01" if n % 3 else "p 1") for n, file in enumerate(FILES)]
    assert set(groups(table("file,label,patient", rows)).values()) == {"p 1"}


@pytest.mark.parametrize(
    ("wrapper", "header", "columns"),
    [
        ("", "image_id,dx,patient", {}),
        ("", "image_id,dx,lesion", {"group": "lesion"}),
        ("unpacked/", "file,label,patient", {}),
    ],
)
def test_a_table_inside_the_folder_gives_the_groups(wrapper, header, columns):
    touch(*(wrapper + file for file in FILES))
    rows = [(Path(file).stem, file[:3], f"p{n // 4}") for n, file in enumerate(FILES)]
    table(header, rows, f"{wrapper}about.csv")
    assert groups("set", **columns) == {file: f"p{n // 4}" for n, file in enumerate(FILES)}
    table(header, rows[1:], f"{wrapper}about.csv")
    with pytest.raises(cnl.InputError, match=r"cat/0.png \(not listed\)"):
        groups("set", **columns)


def test_a_column_that_repeats_the_classes_is_no_grouping():
    touch(*FILES)
    table("file,subject", [(file, file[:3].upper()) for file in FILES])
    assert set(groups("set").values()) == {None}


def test_split_folders_hold_beside_a_table_of_groups():
    files = [f"{'test' if n > 15 else 'train'}/{file}" for n, file in enumerate(FILES)]
    touch(*files)
    table("file,label,patient", [(f, f.split("/")[1], f"p{n // 4}") for n, f in enumerate(files)])
    examples = read_source("set", ReadContext()).examples
    assert {(e.split, e.group) for e in examples if e.name.startswith("test")} == {("test", "p4")}


def test_a_full_path_that_is_gone_has_no_namesake_however_the_table_is_reached(blobs, write_images):
    names = [f"{'ab'[n % 2]}/{n}.png" for n in range(20)]
    folder = write_images("set", dict(zip(names, blobs(20), strict=True))).absolute()
    rows = (f"{folder / name},{name[0]}" for name in names)
    (folder / "labels.csv").write_text("\n".join(["path,label", *rows]))
    (folder / "other").mkdir()
    (folder / "a/4.png").rename(folder / "other/4.png")
    data = cnl.load_data("set/a/../labels.csv")
    assert len(data.pool) + len(data.test) == 19
