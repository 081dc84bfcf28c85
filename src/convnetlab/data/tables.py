"""Tables with a row for each image: its file, its label, and optionally its split and group."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path

from convnetlab.data.folders import image_files
from convnetlab.data.listing import Example, Listing, clean_name, split_named
from convnetlab.data.spreadsheets import readings, sheets
from convnetlab.errors import InputError, some, unknown

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
MAX_ROWS = 5_000_000

# For each role, the headings that it goes by, the most telling first.
_HEADINGS = {
    "file": "path filepath imagepath imgpath filename file imagefile imagefilename imagename fname "
    "image img images photo picture imageid imgid id name",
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
    """`columns` maps a role (`file`, `label`, `split`, `group`) to its heading."""
    finder = _FileFinder(table.parent)
    found: dict[Path, Example] = {}
    skipped = {}
    for line, cells in _rows(table, columns or {}):
        where, name = f"{table.name}, line {line}", cells["file"].replace("\\", "/")
        path = finder.find(name, where) if name else None
        if path is None:
            skipped[name or where] = f"there is no such file ({where})"
        elif not cells["label"]:
            skipped[name] = f"it has no label ({where})"
        else:
            split = _split(cells.get("split", ""), where)
            example = Example(finder.name(path), cells["label"], split, cells.get("group") or None)
            if found.setdefault(path, example)[1:3] != example[1:3]:
                raise InputError(f"{where}: {name} is listed before with another label or split.")
    if not found:
        first = next((f", such as {name}: {why}" for name, why in skipped.items()), "")
        raise NoLabelsError(
            f"{table} has no usable rows{first}. Images are looked for below the table's folder."
        )
    paths = sorted(found, key=lambda path: found[path].name)  # the order of rows must not matter
    return Listing([found[path] for path in paths], paths, skipped=skipped)


def _rows(table: Path, columns: Mapping[str, str]) -> Rows:
    if strangers := columns.keys() - _HEADINGS.keys():
        raise unknown("column role", min(strangers), _HEADINGS)
    is_workbook, found, start = table.suffix.lower() == ".xlsx", dict[str, Rows](), ""
    for name, lines in sheets(table) if is_workbook else readings(table, MAX_ROWS):
        for _, header in islice(lines, _TITLE_ROWS):
            start = start or ",".join(header).strip(", ")
            if places := _find_columns(header, columns):
                found[name] = [
                    (line, _cells(row, places, len(header), f"{table.name}, line {line}"))
                    for line, row in lines
                    if any(map(str.strip, row)) and row != header
                ]
                if "split" in places:
                    _read_splits(found[name], _plain(header[places["split"]]), "split" in columns)
                break
        if found and not is_workbook:
            break
    if len(found) > 1:
        raise InputError(
            f"{table} has labels on the sheets {some(list(found))}. Put them on one, with a "
            "split column if need be."
        )
    if found:
        return found.popitem()[1]
    wanted = some(
        [f"'{heading}'" for heading in {"file": "path", "label": "label", **columns}.values()]
    )
    raise NoLabelsError(
        f"{table} has no header row with the columns {wanted}; it starts "
        f"{start[:80]!r}. Add such a row, or name your own columns, "
        "as in --column file=Photo --column label=Kind."
    )


def _find_columns(header: list[str], columns: Mapping[str, str]) -> dict[str, int] | None:
    headings = [_plain(cell) for cell in header]
    places: dict[str, int] = {}
    for role in sorted(_HEADINGS, key=lambda role: role not in columns):
        wanted = [_plain(columns[role])] if role in columns else _HEADINGS[role].split()
        matches = [headings.index(heading) for heading in wanted if heading in headings]
        if free := [place for place in matches if place not in places.values()]:
            places[role] = free[0]
    if not places.keys() >= {"file", "label", *columns}:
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
    return cells


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", clean_name(heading).casefold())


def _read_splits(rows: Rows, heading: str, is_named: bool) -> None:
    """Spell out `is_valid`, and pass over a `dataset` column that is about something else."""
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


class _FileFinder:
    """Finds the file that a cell means, though its folder, suffix or case may be left loose."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, name: str, where: str) -> Path | None:
        if (self.folder / name).is_file():
            return self.folder / name
        parts = [part for part in name.casefold().split("/") if part not in {"", "."}]
        if not parts:
            return None
        candidates = self._by_tail.get("/".join(parts), [])
        if not candidates and re.match(r"/|[A-Za-z]:/", name):  # a full path on another machine
            tails = (self._by_tail.get("/".join(parts[start:])) for start in range(1, len(parts)))
            candidates = next(filter(None, tails), [])
        if len(candidates) > 1:
            options = some([self.name(path) for path in candidates])
            raise InputError(f"{where}: '{name}' could be any of {options}. Give its full path.")
        return candidates[0] if candidates else None

    def name(self, path: Path) -> str:
        inside = path.is_relative_to(self.folder)
        return clean_name((path.relative_to(self.folder) if inside else path).as_posix())

    @cached_property
    def _by_tail(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in image_files(self.folder):
            parts = self.name(path).casefold().split("/")
            for start in range(len(parts)):
                tail = "/".join(parts[start:])
                index[tail].append(path)
                index[tail[: -len(path.suffix)]].append(path)
        return index
