"""The search among heads on frozen features: backbone, input size and kind of head."""

from dataclasses import replace

import torch

from convnetlab.auto.contest import Contest
from convnetlab.auto.entries import Entry
from convnetlab.auto.suiting import DINO
from convnetlab.data.imageset import ImageSet
from convnetlab.data.splitting import ranks_by
from convnetlab.learn import HeldOut
from convnetlab.nets.sources import ALL
from convnetlab.recipe import Recipe
from convnetlab.stats import wilson_interval

MOBILENET, RESNET = "timm/mobilenetv3_large_100.ra_in1k", "timm/resnet18.a1_in1k"
NAMES = {DINO: "DINOv2-small", MOBILENET: "MobileNetV3", RESNET: "ResNet-18"}

_HEADS = {"softmax": "softmax", "rbf": "RBF SVM", "knn": "kNN"}
_FIRST_LOOK, _A_CLASS = 1000, 10
_LITTLE_TO_GAIN = 0.05  # in error, below which other kinds of model are not worth their time
_NOTHING_TO_GAIN = 0.02
_STILL_CLIMBING = 0.05
_NEIGHBOURS_FAIL = 0.04


class Probes:
    """On a large set they are compared on a part, and only the best one then sees all of it."""

    def __init__(self, contest: Contest, balance: float) -> None:
        self.contest, self.balance, self.part = contest, balance, contest.data
        pool, wanted = self.part.pool, max(_FIRST_LOOK, _A_CLASS * len(self.part.classes))
        if len(pool) >= 1.5 * wanted:
            self.rows = rows_of_part(pool, wanted)
            self.part = replace(self.part, train=pool.take(self.rows), val=pool.take(slice(0)))
        self.best: Entry | None = None
        self.by_backbone: dict[str, Entry] = {}
        self.is_unusual = False
        """Whether the classes differ in ways that pretraining on photos did not teach."""

    @property
    def leave_much(self) -> bool:
        if self.best is None:
            return True
        return len(self.best.rows) > 0 and self.best.error > _LITTLE_TO_GAIN

    def attempt(
        self, model: str, size: int, head: str = "softmax", lead: float = 0
    ) -> Entry | None:
        """It takes the place of the best so far if it is ahead by `lead` standard errors."""
        recipe = Recipe(model=model, size=size, head=head, use_val=True, balance=self.balance)
        entry = self.contest.enter(
            f"{NAMES[model]} at {size} px, {_HEADS[head]}", recipe, self.part
        )
        if entry and (self.best is None or self.contest.can_finish(entry)):
            if model not in self.by_backbone or entry.lead_over(self.by_backbone[model]) > lead:
                self.by_backbone[model] = entry
            if self.best is None or entry.lead_over(self.best) > lead:
                if self.contest.fallback is self.best:
                    self.contest.fallback = entry
                self.best = entry
        return entry

    def climb_sizes(self, last: Entry) -> None:
        """Larger input nearly always helps DINOv2, so where it is cheap it wins a tie."""
        lead = -1 if self.part is self.contest.data else 1
        for size in (196, 224) if self.part.format.side >= 128 else (154, 196):
            count = len(last.rows)
            if not count or wilson_interval(round(last.error * count), count)[1] < _NOTHING_TO_GAIN:
                return
            larger = self.attempt(DINO, size, lead=lead)
            if not larger or last.error - larger.error < _STILL_CLIMBING:
                return
            last = larger

    def vary_the_head(self) -> None:
        """Where the class is what stands out in a picture, its neighbours do nearly as well."""
        if not (self.best and self.best.recipe and self.leave_much):
            return
        plain, model, size = self.best, self.best.recipe.model, self.best.recipe.sample.size
        neighbours = self.attempt(model, size, "knn", lead=2)
        self.attempt(model, size, "rbf", lead=1)
        fail = neighbours is not None and neighbours.error > plain.error + _NEIGHBOURS_FAIL
        self.is_unusual = fail and plain.learned.view == ALL

    def on_all_images(self) -> Entry | None:
        """If the budget does not allow that, the first look has to do."""
        best, whole = self.best, self.contest.data
        if best is None or best.recipe is None or self.part is whole:
            return best
        if entry := self.contest.enter(best.name, best.recipe):
            return entry
        self.contest.note(
            f"The budget let {best.name} learn from only {len(self.rows):,} images. "
            "Its recipe would learn from all."
        )
        rows, probabilities = best.learned.held_out
        best.learned = replace(best.learned, held_out=HeldOut(self.rows[rows], probabilities))
        best.data = whole
        return best


def rows_of_part(images: ImageSet, wanted: int) -> torch.Tensor:
    """About so many, in the proportions of the classes but with some of even the rarest.

    They are chosen by content, so most stay the same when images are added.
    """
    quotas = (images.class_counts() * (wanted / len(images))).ceil().clamp_min(_A_CLASS)
    ranks = ranks_by(images.fingerprints.argsort(stable=True), images.labels)
    return (ranks < quotas[images.labels]).nonzero()[:, 0]
