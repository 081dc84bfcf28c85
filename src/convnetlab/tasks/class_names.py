"""Finding the classes among text labels, and matching labels to them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from convnetlab.utils.errors import InputError, some, unknown
from convnetlab.utils.text import clean_label, in_natural_order

MAX_CLASSES = 10_000


def find_classes(labels: Iterable[str], order: Sequence[str]) -> tuple[str, ...]:
    """List the classes, in the given order and then in natural order. Refuse near-twins."""
    present = set(labels)
    if len(present) < 2:
        raise InputError(
            f"The data has only one class, '{some(list(present))}'. A classifier needs two or more."
        )
    if len(present) > MAX_CLASSES:
        raise InputError(
            f"The data has {len(present):,} classes, and the limit is {MAX_CLASSES:,}. "
            "Is the label column the right one?"
        )
    by_case: dict[str, str] = {}
    for name in sorted(present):
        # Single letters are exempt: in character recognition, A and a are two classes.
        if len(name) > 1 and (other := by_case.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"The classes '{other}' and '{name}' differ only in case. "
                "Spell them alike, or rename one if they are different classes."
            )
    if twins := sorted(name for name in present if name.isdecimal() and f"{name}.0" in present):
        raise InputError(
            f"The labels '{twins[0]}' and '{twins[0]}.0' are both used. Spell them alike."
        )
    ordered = [name for name in dict.fromkeys(order) if name in present]
    return (*ordered, *in_natural_order(present.difference(ordered)))


def spellings(labels: Iterable[str], classes: Sequence[str] = ()) -> dict[str, str]:
    """Map each label to the class that looks just like it, or else to its clean spelling.

    A model's classes may hold invisible characters, and may even differ only in those.
    """
    exact, alike = set(classes), {clean_label(name): name for name in reversed(classes)}
    cleaned = {label: clean_label(label) or label for label in set(labels)}
    return {old: old if old in exact else alike.get(new, new) for old, new in cleaned.items()}


def label_positions(labels: Sequence[str], classes: tuple[str, ...]) -> Tensor:
    """Look up each label's position in `classes`, by name."""
    positions = {name: position for position, name in enumerate(classes)}
    spelled = spellings(labels, classes)
    if unknown_labels := set(spelled.values()) - positions.keys():
        first = min(unknown_labels)
        raise InputError(
            f"The model was not trained on this class. {unknown('class', first, classes)}"
        )
    return torch.tensor([positions[spelled[label]] for label in labels], dtype=torch.int64)
