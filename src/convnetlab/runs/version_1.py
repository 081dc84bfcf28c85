"""The upgrade of runs from format version 1, which had no ids, groups or sketches."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from convnetlab.data.grouping.names import text_hash
from convnetlab.data.seen import Seen
from convnetlab.runs.record import Record


def name_ids(names: Sequence[str]) -> Tensor:
    """Make ids for images that are known only by name."""
    return torch.tensor([text_hash(name) for name in names], dtype=torch.int64)


def upgrade(record: Record, old: Mapping[str, Tensor]) -> tuple[Record, dict[str, Tensor]]:
    """Convert a record and its evidence's tensors to the current format."""
    names = record.data.split
    seen = Seen(torch.cat([old["train_fingerprints"], old["val_fingerprints"]]))
    val = old["val_probabilities"]
    rows = (val.amax(1) > val.amin(1)).nonzero()[:, 0]  # even ones marked no prediction
    tensors = {
        **old,
        **seen.tensors(),
        "held_out_probabilities": val[rows],
        "held_out_labels": old["val_labels"][rows],
        "held_out_ids": name_ids(names["val"])[rows],
        "held_out_groups": old["val_fingerprints"][rows],
        "test_ids": name_ids(names["test"]),
        "test_groups": old["test_fingerprints"],
        "test_leaks": torch.isin(old["test_fingerprints"], seen.hashes),
    }
    splits = {name: split for split, members in names.items() for name in members}
    suspects = tuple(
        suspect.model_copy(update={"split": splits.get(suspect.path, "train")})
        for suspect in record.findings.suspect_labels
    )
    findings = record.findings.model_copy(update={"suspect_labels": suspects})
    return record.model_copy(update={"findings": findings}), tensors
