"""Tables with a row for each image: its file, its label, and optionally its split and group."""

import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from convnetlab.data.readers.file_finder import Cell, FileMatch, find_files
from convnetlab.data.readers.group_cells import check_blank_groups
from convnetlab.data.readers.label_checks import SEVERAL_LABELS
from convnetlab.data.readers.listing import Example, Listing, name_below, split_named
from convnetlab.data.readers.masks import find_masks
from convnetlab.data.readers.spreadsheets import read_delimited, read_sheets
from convnetlab.utils.errors import InputError, some, unknown
from convnetlab.utils.text import clean_label, clean_name

MAX_ROWS = 5_000_000

# For each role, the headings that it goes by, the most telling first.
_HEADINGS = {
    "file": "path filepath imagepath imgpath filename file imagefile imagefilename imagename fname "
    "image img images photo picture imageid imgid id name paths filepaths filenames files",
    "label": "label labels class classname labelname category target classid species breed y",
    "split": "split set subset partition dataset isvalid",
    "group": "group groupid subject subjectid patient patientid",
}
_TITLE_ROWS = 20

Rows = list[tuple[int, dict[str, str]]]
"""For each row, its line number and its cells by role."""


class NoLabelsError(InputError):
    """The table is not recognisably a table of labels."""


def read_table(table: Path, columns: Mapping[str, str] | None = None) -> Listing:
    """List the examples in a table of labels.

    `columns` maps a role (`file`, `label`, `split`, `group`) to its heading, or to '' for none. The
    role `class` is `label`, for a column whose cells are classes whatever they look like.
    """
    roles = dict(columns or {})
    if are_classes := "class" in roles:
        roles["label"] = roles.pop("class")
    rows, headings = _rows(table, roles, "label")
    found, lines, skipped = dict[Path, Example](), dict[str, str](), dict[str, str]()
    for (line, cells), (path, namesake) in zip(rows, _files(table, rows), strict=True):
        where, name = f"{table.name}, line {line}", cells["file"]
        if path is None:
            skipped[name or where] = f"there is no such file ({where})"
            if namesake:
                other = name_below(table.parent, namesake)
                skipped[name] += f". If {other} is meant, give that path"
        elif not clean_label(cells["label"]):
            skipped[name] = f"it has no label ({where})"
        else:
            split, group = _split(cells.get("split", ""), where), cells.get("group") or None
            example = Example(name_below(table.parent, path), cells["label"], split, group)
            _check_repeat(found.setdefault(path, example), example, f"{where}: {name}")
            lines[example.name] = f"line {line}"
    for path, reason in find_masks(list(found)).items():
        skipped[found.pop(path).name] = reason
    if not found:
        first = next((f", such as {name}: {why}" for name, why in skipped.items()), "")
        raise NoLabelsError(
            f"{table} has no usable rows{first}. Images are looked for below the table's folder."
        )
    if "group" in headings:
        check_blank_groups(list(found.values()), lines, table.name)
    paths = sorted(found, key=lambda path: found[path].name)  # the order of rows must not matter
    heading = None if are_classes else headings["label"]
    return Listing([found[path] for path in paths], paths, skipped=skipped, label_heading=heading)


def read_groups(table: Path, columns: Mapping[str, str]) -> dict[Path, tuple[str, str]]:
    """Map each file that a table lists to its group and its line. The table needs no labels."""
    rows, _ = _rows(table, columns, "group")
    groups: dict[Path, tuple[str, str]] = {}
    for (line, cells), (path, _) in zip(rows, _files(table, rows), strict=True):
        entry = cells["group"], f"line {line}"
        if path and groups.setdefault(path, entry)[0] != cells["group"]:
            raise InputError(
                f"{table.name}, line {line}: {cells['file']} is listed before with another group."
            )
    return groups


def _files(table: Path, rows: Rows) -> list[FileMatch]:
    cells = [Cell(c["file"], c.get("label", ""), f"{table.name}, line {line}") for line, c in rows]
    return find_files(table.parent, cells)


def _check_repeat(first: Example, again: Example, who: str) -> None:
    if first is again:
        return
    if clean_label(first.label) != clean_label(again.label):
        raise InputError(f"{who} is listed before with another label. {SEVERAL_LABELS}.")
    for role in ("split", "group"):
        if getattr(first, role) != getattr(again, role):
            raise InputError(f"{who} is listed before with another {role}. Keep one of the rows.")


def _rows(table: Path, columns: Mapping[str, str], needed: str) -> tuple[Rows, dict[str, str]]:
    """Read the rows below a header with the `file` and `needed` roles, and each role's heading."""
    if unknown_roles := columns.keys() - _HEADINGS.keys():
        raise unknown("column role", min(unknown_roles), [*_HEADINGS, "class"])
    is_workbook, found, start = table.suffix.lower() == ".xlsx", dict[str, Rows](), ""
    for name, lines in read_sheets(table) if is_workbook else read_delimited(table, MAX_ROWS):
        for _, header in islice(lines, _TITLE_ROWS):
            start = start or ",".join(header).strip(", ")
            if places := _find_columns(header, columns, needed):
                headings = {role: clean_label(header[at]) for role, at in places.items()}
                found[name] = [
                    (line, _cells(row, places, len(header), f"{table.name}, line {line}"))
                    for line, row in lines
                    if any(map(str.strip, row)) and row != header
                ]
                if "split" in places:
                    _read_splits(
                        found[name],
                        _normalised_heading(header[places["split"]]),
                        "split" in columns,
                    )
                break
        if found and not is_workbook:
            break
    if len(found) > 1:
        raise InputError(
            f"{table} has labels on the sheets {some(list(found))}. Put them on one, with a "
            "split column if need be."
        )
    if found:
        return found.popitem()[1], headings
    wanted = some(
        [
            f"'{heading}'"
            for heading in {"file": "path", "label": "label", **columns}.values()
            if heading
        ]
    )
    raise NoLabelsError(
        f"{table} has no header row with the columns {wanted}; it starts "
        f"{start[:80]!r}. Add such a row, or name your own columns, "
        "as in --column file=Photo --column label=Kind."
    )


def _find_columns(
    header: list[str], columns: Mapping[str, str], needed: str
) -> dict[str, int] | None:
    headings = [_normalised_heading(cell) for cell in header]
    places: dict[str, int] = {}
    unwanted = {role for role, heading in columns.items() if not heading}
    for role in sorted(_HEADINGS, key=lambda role: role not in columns):
        if role in unwanted:
            continue
        wanted = (
            [_normalised_heading(columns[role])] if role in columns else _HEADINGS[role].split()
        )
        matches = [headings.index(heading) for heading in wanted if heading in headings]
        if free := [place for place in matches if place not in places.values()]:
            places[role] = free[0]
    if not places.keys() >= {"file", needed, *(columns.keys() - unwanted)}:
        return None
    for place in places.values():
        if headings.count(headings[place]) > 1:
            raise InputError(f"The table has two columns named '{header[place]}'. Rename one.")
    return places


def _cells(row: list[str], places: dict[str, int], width: int, where: str) -> dict[str, str]:
    if any(map(str.strip, row[width:])):
        raise InputError(f"{where} has more cells than the header. Quote text that holds a comma.")
    cells = {role: clean_name(row[at]) if at < len(row) else "" for role, at in places.items()}
    if any("\n" in cell for cell in cells.values()):
        raise InputError(f"{where}: a cell runs over several lines. Is a quote left open?")
    tidied = {role: clean_label(cells[role]) for role in ("split", "group") if role in cells}
    return cells | tidied | {"file": cells["file"].replace("\\", "/")}


def _normalised_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", clean_name(heading).casefold())


def _read_splits(rows: Rows, heading: str, is_named: bool) -> None:
    """Turn `is_valid` flags into splits, and drop a `dataset` column that holds no splits."""
    flags = (
        {"true": "val", "1": "val", "false": "train", "0": "train"} if heading == "isvalid" else {}
    )
    for _, cells in rows:
        cells["split"] = flags.get(cells["split"].lower(), cells["split"])
    vague = heading in {"dataset", "set", "subset"} and not is_named
    if vague and not any(split_named(cells["split"]) for _, cells in rows):
        for _, cells in rows:
            del cells["split"]


def _split(cell: str, where: str) -> str | None:
    if cell and not split_named(cell):
        raise InputError(f"{where}: the split '{cell}' is none of train, val and test.")
    return split_named(cell)
