import csv
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import convnetlab as cnl
from convnetlab.data.readers.tables import read_table

NAMES = "1.png", "2.png", "3.png"


@pytest.fixture(autouse=True)
def _files(_isolated):
    for name in NAMES:
        Path(name).touch()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def labels(path):
    return [example.label for example in read_table(Path(path)).examples]


def test_cells_are_read_as_the_sheet_shows_them():
    rows = [
        ["My pictures"],
        [],
        [None, "File", "Label"],
        [None, 1, 7],
        [],
        [None, 2.0, 7],
        [None, 3, "NA"],
    ]
    book = workbook(notes=[["Taken in May"]], labels=rows)
    book["labels"]["C4"].number_format = "000"
    book.save("labels.xlsx")
    assert labels("labels.xlsx") == ["007", "7", "NA"]


def test_labels_on_two_sheets_are_refused_unless_one_is_hidden():
    book = workbook(old=[["file", "label"], [1, "a"]], new=[["file", "label"], [1, "b"]])
    book.save("labels.xlsx")
    with pytest.raises(cnl.InputError, match="the sheets old, new"):
        labels("labels.xlsx")
    book["old"].sheet_state = "hidden"
    book.save("labels.xlsx")
    assert labels("labels.xlsx") == ["b"]


def test_a_file_that_is_no_workbook_is_named():
    Path("labels.xlsx").write_text("file,label\n")
    with pytest.raises(cnl.InputError, match=r"labels\.xlsx is damaged"):
        cnl.load_data("labels.xlsx")


texts = st.text("ab07 ,;|\"'.é猫<", min_size=1, max_size=6).map(str.strip).filter(bool)
reusing_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@reusing_files
@given(
    st.tuples(texts, texts, texts), st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-8-sig"])
)
def test_any_labels_come_back_from_any_kind_of_table(wanted, delimiter, encoding):
    rows = [("File", "Label"), *zip(NAMES, wanted, strict=True)]
    with Path("labels.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    workbook(labels=rows).save("labels.xlsx")
    assert labels("labels.csv") == labels("labels.xlsx") == list(wanted)


@reusing_files
@given(st.binary(max_size=40), st.sampled_from([b"", b"file,label\n1.png,a\n"]))
def test_any_bytes_give_a_table_or_a_message(tail, start):
    Path("labels.csv").write_bytes(start + tail)
    try:
        found = labels("labels.csv")
    except cnl.InputError as error:
        found = str(error)
    assert "labels.csv" in found or found[0] == "a"


def test_merged_groups_hold_in_a_large_workbook():
    book = workbook(labels=[["file", "label", "patient"], [1, "a", "p"], [2, "b"], [3, "b", "q"]])
    book["labels"].merge_cells("C2:C3")
    book.save("labels.xlsx")
    with zipfile.ZipFile("labels.xlsx", "a") as archive:
        archive.writestr("xl/media/photo.bin", bytes(2**21))
    assert [example.group for example in read_table(Path("labels.xlsx")).examples] == list("ppq")


def test_a_merged_label_holds_for_each_of_its_rows():
    book = workbook(labels=[["file", "label"], [1, "a"], [2], [3, "b"]])
    book["labels"].merge_cells("B2:B3")
    book.save("labels.xlsx")
    assert labels("labels.xlsx") == ["a", "a", "b"]
