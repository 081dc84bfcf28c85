"""Recognising labels that are not classes: lists of several labels, and measurements."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from statistics import median

from convnetlab.utils.errors import InputError, some

SEVERAL_LABELS = "Several labels for one image (multi-label classification) are not supported"
MEASUREMENTS = "Predicting a number (regression) is not supported"

_NUMBER = re.compile(r"[$€£]?([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?) ?(%|°?[^\W\d_]{0,6})")
_LIST_SEPARATOR = r"[,;|]"
_WORD_SEPARATORS = r"[+/&]| and ", " "  # which the names of classes hold too
_CLASS_HEADING = re.compile(r".*(class|category|species|breed|id|code|type|kind).?")
_QUANTITY_HEADING = re.compile(
    r"\b(age|weight|mass|height|length|width|size|area|volume|price|cost|count|score|value|angle"
    r"|distance|depth|temperature|speed|percent|amount|bmi)s?\b"
)
_MOST_GRADES, _MOST_WHOLE_GRADES = 12, 20


def check_classes(labels: Iterable[str], heading: str, remedy: str) -> None:
    """Refuse labels that look like another task's. `remedy` says how to insist on classes."""
    counts = Counter(labels)
    if _are_measurements(counts, re.sub(r"[\W_]+", " ", heading.casefold()).strip()):
        raise InputError(
            f"The labels look like measurements: {len(counts):,} different numbers, such as "
            f"{some(list(counts)[:3])}. {MEASUREMENTS}; sort them into a few ranges. "
            f"If each number is a class, {remedy}."
        )
    if lists := _lists(counts):
        raise InputError(
            f"Labels such as '{lists[0]}' look like lists. {SEVERAL_LABELS}; fit one model for "
            f"each label, on a column of yes and no. If each combination is a class, {remedy}."
        )


def check_folder_names(labels: Iterable[str]) -> None:
    """Refuse class folders that are named by many fractions, as measurements would be."""
    counts = Counter(label for label in labels if re.fullmatch(r"[+-]?\d*\.\d+", label))
    if len(counts) > _MOST_GRADES and median(counts.values()) < 5:
        check_classes(counts.elements(), "", "put a letter before each folder's name")


def _are_measurements(counts: Counter[str], heading: str) -> bool:
    matches = [match for label in counts if (match := _NUMBER.fullmatch(label))]
    units = {match[2] for match in matches}
    if len(matches) < max(5, 0.8 * len(counts)) or len(units) > 1:
        return False
    uses = sorted(counts[match[0]] for match in matches)
    values = sorted({float(match[1].replace(",", ".")) for match in matches})
    if not all(value.is_integer() for value in values):
        is_list = all(
            part.isdecimal() and part in counts for m in matches for part in m[1].split(",")
        )
        return not is_list and (len(values) > _MOST_GRADES or median(uses) < 2)
    if _QUANTITY_HEADING.search(heading) and not _CLASS_HEADING.fullmatch(heading):
        return len(values) > _MOST_GRADES
    is_padded = any(re.match(r"0\d", match[1]) for match in matches)
    if len(values) <= _MOST_WHOLE_GRADES or is_padded or _CLASS_HEADING.fullmatch(heading):
        return False
    coverage = len(values) / (values[-1] - values[0] + 1)
    is_numbering = values[0] in {0, 1} and coverage >= 0.9
    is_balanced = uses[0] > 1 and uses[-1] <= 1.5 * uses[0]
    are_codes = coverage < 0.2 and median(uses) >= 3
    return not (is_numbering or is_balanced or are_codes)


def _lists(labels: Collection[str]) -> list[str]:
    """Find the labels that are lists of labels, if most of those with a separator are."""
    for separator in (_LIST_SEPARATOR, *_WORD_SEPARATORS):
        parts = {label: _parts(label, separator) for label in labels}
        lists = [label for label in labels if len(parts[label]) > 1]
        uses, places = Counter[str](), defaultdict[str, set[int]](set)
        for items in parts.values():
            uses.update(set(items))
            for place, item in enumerate(items):
                places[item].add(place)
        # "tench, Tinca tinca" has parts of its own, and in "red apple" each part keeps its place.
        shared = [label for label in lists if all(uses[item] > 1 for item in parts[label])]
        moves = any(len(found) > 1 for found in places.values())
        sets = {frozenset(items) for items in parts.values()}
        extended = [
            label for label in lists if any(set(parts[label]) - {p} in sets for p in parts[label])
        ]
        if separator == _LIST_SEPARATOR:
            varies = moves or len({len(items) for items in parts.values()}) > 1
            terse = [label for label in extended if not re.search(r"[,;|] ", label)]
            bracketed = [label for label in lists if re.fullmatch(r"[\[{(].*[\]})]", label)]
            found = max(shared if varies else [], terse, bracketed, key=len)
            if found and 2 * len(found) >= len(lists):
                return found
        elif (
            moves and lists and len(shared) >= 0.8 * len(lists) and 2 * len(extended) >= len(lists)
        ):
            return shared
    return []


def _parts(label: str, separator: str) -> list[str]:
    parts = (part.strip(" '\"[](){}") for part in re.split(separator, label.casefold()))
    return [part for part in parts if part]
