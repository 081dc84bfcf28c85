"""Checking a data set on its own, with a model that is made for the purpose."""

from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from convnetlab import progress
from convnetlab.auto.contest import Contest
from convnetlab.auto.entries import Entry
from convnetlab.auto.pilot import fly_pilot, pretraining_may_help
from convnetlab.auto.probes import MOBILENET, Probes, rows_of_part
from convnetlab.auto.suiting import DINO, fastnet_for, is_photo_sized, usual_balance
from convnetlab.conditions import Conditions
from convnetlab.data.imageset import ImageSet, Splits
from convnetlab.data.listing import Listing
from convnetlab.data.splitting import assign_folds
from convnetlab.findings import Findings, Opinions, find
from convnetlab.notebook import Displayable
from convnetlab.recipe import Recipe
from convnetlab.thumbnails import thumbnails

_MOST_TO_LEARN_FROM = 6000  # the other images are only predicted, so the cost stays linear
_MOST_AT_FULL_SIZE = 3000
_PREDICTED_AT_ONCE = 8192
_IMAGES_SEEN = 40_000  # by each net that trains


@dataclass(eq=False, repr=False)
class Audit(Displayable):
    name: str
    count: int
    findings: Findings
    pictures: Tensor
    """A thumbnail for each of `findings.pictured`."""
    judge: str
    """The model that tested the labels, and how well it did."""
    grouping: str
    """Which groups the images come in, in words."""

    def summary(self) -> dict[str, object]:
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
            "Classes with very few images": len(found.small_classes),
        }
        lines = (f"{what:30}{count:8,}" for what, count in counts.items())
        title = f"{self.name}: {self.count:,} images, {found.judged:,} labels tested"
        return "\n".join([title, *lines, self.grouping]).rstrip()


def audit(data: Splits, listing: Listing | None, conditions: Conditions) -> Audit:
    """With the source's `listing`, images go by their paths instead of their names."""
    names = list(chain.from_iterable(images.names for _, images in data.items()))
    files: dict[str, str] = {}
    if listing and isinstance(listing.images, list):
        files = {e.name: str(p) for e, p in zip(listing.examples, listing.images, strict=True)}
    opinions, judge = _second_opinions(data, conditions)
    findings, shown = find(data, opinions, [files.get(name, name) for name in names])
    skipped = {files.get(name, name): reason for name, reason in data.skipped.items()}
    unreadable = tuple(
        files.get(name, name)
        for name, reason in data.skipped.items()
        if not listing or name in files or reason.startswith("there is no such file")
    )
    findings = findings.model_copy(update={"skipped": skipped, "unreadable": unreadable})
    pictures = thumbnails([one.images for one in shown], data.format)
    return Audit(data.name, len(names), findings, pictures, judge, data.grouping)


def _second_opinions(data: Splits, conditions: Conditions) -> tuple[Opinions, str]:
    whole = data.pool + data.test
    rows = rows_of_part(whole, _MOST_TO_LEARN_FROM)
    part = replace(
        data, train=whole.take(rows), val=whole.take(slice(0)), test=whole.take(slice(0))
    )
    can_fold = (assign_folds(part.train, 3, conditions.seed) >= 0).any()
    entry = _judge(Contest(part, conditions), len(whole)) if can_fold else None
    if entry is None:
        progress.warn("The labels were not tested: no model could be fitted to these images.")
        return Opinions.of(rows[:0], torch.ones(0, 1), rows[:0]), "none"
    held, probabilities = entry.learned.held_out
    parts = [Opinions.of(rows[held], probabilities, whole.labels[rows[held]])]
    others = (~torch.isin(torch.arange(len(whole)), rows)).nonzero()[:, 0]
    with progress.bar("Testing labels", len(others)) as advance:
        for some in others.split(_PREDICTED_AT_ONCE) if len(others) else ():
            images: ImageSet = whole.take(some)
            parts.append(Opinions.of(some, entry.learned.probabilities(images), images.labels))
            advance(len(some))
    return Opinions.joined(parts), f"{entry.name}, which agrees with {1 - entry.error:.1%} of them"


def _judge(contest: Contest, count: int) -> Entry | None:
    """Frozen features, unless the images are small and a trial net does better."""
    data, wants_probe = contest.data, is_photo_sized(contest.data)
    pilot = None if wants_probe else fly_pilot(contest)
    if not wants_probe and pretraining_may_help(data, pilot):
        probe = Probes(contest, usual_balance(data)).attempt(MOBILENET, 128)
        wants_probe = probe is not None and (pilot is None or probe.error < 0.8 * pilot.error)
    if wants_probe:
        size = 0 if is_photo_sized(data) and count <= _MOST_AT_FULL_SIZE else 112
        if entry := contest.enter(
            "DINOv2-small", Recipe(model=DINO, size=size, use_val=True, folds=5)
        ):
            return entry
    base = Recipe(model="fastnet")
    suited = fastnet_for(base, data)
    suited["epochs"] = min(suited["epochs"], 15, max(2, _IMAGES_SEEN // len(data.train)))
    suited["batch_size"] = min(suited["batch_size"], 128)
    mirrors = bool(pilot and pilot.mirrors)
    return contest.enter("fastnet", base.change(**suited, flip=mirrors, use_val=True, folds=3))
