"""The part of a page that shows a data set's faults: suspect labels, duplicates and leaks."""

from typing import Any

from torch import Tensor

from convnetlab.reports.encoding import compact_url
from convnetlab.runs.findings import Findings

_MAX_FAMILIES = 24


def content(findings: Findings, thumbnails: Tensor) -> dict[str, Any]:
    """Gather the template's variables for these findings and their thumbnails."""
    cards = {
        path: {"path": path, "label": label, "split": split, "url": compact_url(thumbnail)}
        for (path, label, split), thumbnail in zip(findings.pictured, thumbnails, strict=True)
    }
    conflicts, leaks = set(findings.conflicts), set(findings.leaks)
    kinds = {
        "Copies with different labels": findings.conflicts,
        "Copies in more than one split": [f for f in findings.leaks if f not in conflicts],
        "Other copies": [f for f in findings.duplicates if f not in conflicts and f not in leaks],
    }
    return {
        "findings": findings,
        "suspects": [
            (s, cards[s.path]["url"]) for s in findings.training_suspects() if s.path in cards
        ][:48],
        "test_suspects": [
            cards[s.path] for s in findings.suspect_labels if s.split == "test" and s.path in cards
        ],
        "odd_pictures": [
            (kind, len(paths), [cards[path] for path in paths if path in cards])
            for kind, paths in findings.odd_pictures.items()
            if paths
        ],
        "copies": [
            {
                "title": title,
                "count": len(families),
                "families": [
                    (len(family), shown[:4])
                    for family in families[:_MAX_FAMILIES]
                    if (shown := [cards[path] for path in family if path in cards])
                ],
            }
            for title, families in kinds.items()
            if families
        ],
        "blocky": max(thumbnails.shape[2:]) <= 48,
    }
