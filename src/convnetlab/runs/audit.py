"""What `check` found in a data set."""

from dataclasses import dataclass

from torch import Tensor

from convnetlab.runs.findings import Findings
from convnetlab.utils.display import Displayable


@dataclass(eq=False, repr=False)
class Audit(Displayable):
    """The result of `check`: a data set's findings, with thumbnails."""

    name: str
    count: int
    findings: Findings
    thumbnails: Tensor
    """One for each of `findings.pictured`."""
    judge: str
    """The model that tested the labels, and how well it did."""
    grouping: str
    """Which groups the images come in, in words."""

    def summary(self) -> dict[str, object]:
        """Return the findings as a dict that can be written as JSON."""
        found = self.findings.model_dump(mode="json", exclude={"pictured"})
        return found | {"count": self.count, "judge": self.judge, "grouping": self.grouping}

    def __repr__(self) -> str:
        found = self.findings
        counts = {
            "Files that cannot be read": len(found.unreadable),
            "Other files left out": len(found.skipped) - len(found.unreadable),
            "Pictures that have copies": len(found.duplicates),
            "  with different labels": len(found.conflicts),
            "  in more than one split": len(found.leaks),
            "Labels that a model disputes": len(found.suspect_labels),
            **{
                f"Pictures that look {kind}": len(paths)
                for kind, paths in found.odd_pictures.items()
            },
            "Shortcuts to a class": len(found.shortcuts),
            "Classes with very few images": len(found.small_classes),
        }
        lines = (f"{what:30}{count:8,}" for what, count in counts.items())
        title = f"{self.name}: {self.count:,} images, {found.judged:,} labels tested"
        title += f", of which {found.wrong_labels} are wrong" if found.wrong_labels else ""
        return "\n".join([title, *lines, self.grouping]).rstrip()
