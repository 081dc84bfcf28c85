import pytest

import convnetlab as cnl
from convnetlab.data.readers.tables import read_table

WANTED = {"images/a.png": "NA", "images/b.png": "007", "images/c d.png": "x, y"}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "images").mkdir()
    for name in WANTED:
        (tmp_path / name).touch()

    def read(text, columns=None):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / "labels.csv", columns)

    return read


@pytest.mark.parametrize(
    "text",
    [
        'path,label\nimages/a.png,NA\nimages/b.png,007\nimages/c d.png,"x, y"\n',
        "\ufeffFile;CLASS\r\nimages\\a.png;NA\r\nimages\\b.png;007\r\nimages\\c d.png;x, y\r\n",
        'My photos,,\n,,\nlabel,image,notes\n007,b,\n,,\nNA,a,hm\n"x, y",c d,\n\n',
        "id\tcategory\n a.png \t NA\0\nB.PNG\t007\nC:\\old\\images\\c d.png\tx, y",
    ],
)
def test_tables_as_spreadsheets_save_them(read, text):
    assert {example.name: example.label for example in read(text).examples} == WANTED


def test_columns_can_be_named(read):
    listing = read("Pic,label,Kind\na,1,cat\nb,2,dog\n", {"file": "pic", "label": "Kind"})
    assert [example.label for example in listing.examples] == ["cat", "dog"]


def test_split_and_group_columns_are_read(read):
    listing = read("path,label,split,patient\na,1,Training,p\nb,2,valid,\n")
    assert [example[2:] for example in listing.examples] == [("train", "p"), ("val", None)]


def test_rows_without_a_file_or_a_label_are_named(read):
    assert read("path,label\na,1\nb,\ngone.png,2\n").skipped == {
        "b": "it has no label (labels.csv, line 3)",
        "gone.png": "there is no such file (labels.csv, line 4)",
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.png,cat\nb.png,dog\n", "no header row"),
        ("path,label\na,cat\na.png,dog\n", "line 3: a.png is listed before"),
        ("path,label\na,x, y\n", "line 2 has more cells"),
        ("path,label,split\na,x,later\n", "the split 'later'"),
        ("path,label\na,été\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_ambiguous_tables_are_refused(read, text, cause):
    with pytest.raises(cnl.InputError, match=cause):
        read(text)


def test_a_table_gives_the_same_splits_as_the_folders(tmp_path, write_folders):
    root = write_folders(tmp_path / "set")
    by_folders = cnl.load_data(root)
    rows = [f"{path.name},{path.parent.name}" for path in root.glob("*/*.png")]
    (root / "labels.csv").write_text("\n".join(["file,label", *rows]))
    assert cnl.load_data(root / "labels.csv").test.names == by_folders.test.names


@pytest.mark.parametrize(
    ("column", "splits"),
    [("is_valid\na,x,0\nb,y,1", ["train", "val"]), ("dataset\na,x,web\nb,y,lab", [None, None])],
)
def test_columns_that_may_hold_the_split(read, column, splits):
    assert [example.split for example in read(f"path,label,{column}").examples] == splits


def test_a_group_that_a_given_split_parts_is_named(tmp_path, write_folders, capsys):
    paths = sorted(write_folders(tmp_path / "set").glob("*/*.png"))
    rows = [
        f"{p.name},{p.parent.name},{'test' if n % 5 == 0 else 'train'},p{n or 1}"
        for n, p in enumerate(paths)
    ]
    (tmp_path / "set/labels.csv").write_text("\n".join(["file,label,split,patient", *rows]))
    cnl.load_data("set/labels.csv")
    assert "outside it: p1." in capsys.readouterr().err
