"""Rows of text from a delimited file or from a workbook."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from convnetlab.utils.errors import InputError

Lines = Iterator[tuple[int, list[str]]]
"""Each row's number, and its cells."""

_DELIMITERS = ",;\t|"
_LONGEST_USUAL_ROW = 1000
_WIDEST_SHEET = 1000


class UnreadableTableError(InputError):
    """The file cannot be taken apart into rows and cells."""


def read_delimited(table: Path, most_rows: int) -> Iterator[tuple[str, Lines]]:
    """Parse a text file with each of the usual delimiters in turn."""
    too_long = UnreadableTableError(
        f"{table} is past the limit of {most_rows:,} rows. Split it up."
    )
    if table.stat().st_size > most_rows * _LONGEST_USUAL_ROW:
        raise too_long
    try:
        text = table.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UnreadableTableError(f"{table} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    if text.count("\n") > most_rows + 1:
        raise too_long

    def lines(delimiter: str) -> Lines:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            yield from ((reader.line_num, row) for row in reader)
        except csv.Error as error:
            raise UnreadableTableError(f"{table}, line {reader.line_num}: {error}.") from None

    return ((delimiter, lines(delimiter)) for delimiter in _DELIMITERS)


def read_sheets(table: Path) -> Iterator[tuple[str, Lines]]:
    """Read the visible sheets of an .xlsx file."""
    import openpyxl

    try:
        with (
            warnings.catch_warnings(action="ignore"),
            table.open("rb") as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
        ):
            visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            content = {sheet.title: _grid(sheet) for sheet in visible}
    except OSError:
        raise
    except Exception as error:  # a zip file, XML and openpyxl each have errors of their own
        raise UnreadableTableError(
            f"{table} is damaged, locked by a password or no workbook ({error}). "
            "Save it again as .xlsx or 'CSV UTF-8'."
        ) from error
    return ((name, enumerate(rows, 1)) for name, rows in content.items())


def _grid(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # some programs record a wrong extent
    rows = [[_cell_text(cell) for cell in row[:_WIDEST_SHEET]] for row in sheet.iter_rows()]
    for row in rows:
        while row and not row[-1]:
            row.pop()
    width = max(map(len, rows), default=0)
    rows = [row and row + [""] * (width - len(row)) for row in rows]
    for column, top, _, bottom in _merged_ranges(sheet):  # what spans rows holds for each
        first, *others = rows[top - 1 : bottom] or [[]]
        for row in others:
            if column <= min(len(row), len(first)):
                row[column - 1] = first[column - 1]
    return rows


def _merged_ranges(sheet: Any) -> Iterator[tuple[int, int, int, int]]:
    """Read the merged ranges from the XML: openpyxl gives them only with all cells in memory."""
    from openpyxl.utils import range_boundaries
    from openpyxl.xml.functions import iterparse

    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                yield range_boundaries(element.get("ref"))
            element.clear()


def _cell_text(cell: Any) -> str:
    """Format a cell as the sheet shows it: 7 in the format 000 is 007."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format or "") else 1
        return f"{int(value):0{digits}}"
    return "" if value is None or cell.data_type == "e" else str(value).removesuffix(" 00:00:00")
