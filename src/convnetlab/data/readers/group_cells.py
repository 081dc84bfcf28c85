"""Checking that a table gives a group to every image that needs one."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from convnetlab.data.readers.listing import Example
from convnetlab.utils.errors import InputError, some

logger = logging.getLogger(__name__)


def check_blank_groups(examples: Sequence[Example], places: Mapping[str, str], table: str) -> None:
    """Refuse blanks that could put one group on both sides of a split, and name the others.

    `places` says, by an example's name, where its cell is.
    """
    blanks = [example for example in examples if not example.group]
    if not blanks:
        return
    named = some([f"{e.name} ({places.get(e.name, 'not listed')})" for e in blanks])
    problem = f"In {table}, the group is blank for {len(blanks):,} of the images: {named}."
    counts = Counter((example.split, bool(example.group)) for example in examples)
    is_split = any(split in {"val", "test"} for split, _ in counts)
    if any(
        counts[split, True]
        and (not (split and is_split) or counts[split, False] > counts[split, True])
        for split in {example.split for example in blanks}
    ):
        raise InputError(
            f"{problem} They could be tested on while the rest of their group is trained on. "
            "Fill in every row, with a name of its own for an image that is in no group; "
            "or, to do without the column, add --column group=''."
        )
    logger.warning(f"{problem} Each counts as a group of its own.")
