"""The search among heads on frozen features: backbone, input size and kind of head."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from convnetlab.data.image_set import ImageSet
from convnetlab.data.splitting import ranks_by
from convnetlab.models.backbones.base import ALL
from convnetlab.models.backbones.catalogue import BackboneInfo
from convnetlab.selection import candidates
from convnetlab.selection.candidates import Candidate
from convnetlab.selection.scoring import Failure, Scored
from convnetlab.selection.search import ModelSearch
from convnetlab.utils.stats import wilson_interval

_SUBSET_SIZE, _LEAST_PER_CLASS = 1000, 10
_LITTLE_TO_GAIN = 0.05  # in error, below which other kinds of model are not worth their time
_NOTHING_TO_GAIN = 0.02
_GAIN_FOR_NEXT_SIZE = 0.05
_KNN_ERROR_GAP = 0.04
LARGE_SIDE = 128


class Probe(NamedTuple):
    """A fitted head on frozen features, with the backbone and input size that gave them."""

    backbone: BackboneInfo
    size: int
    candidate: Candidate
    scored: Scored


class ProbeSearch:
    """A search that keeps the best probe. On a large set it compares them on a subset."""

    def __init__(self, search: ModelSearch, balance: float) -> None:
        self.search, self.balance, self.subset = search, balance, search.data
        pool, wanted = (
            search.data.pool,
            max(_SUBSET_SIZE, _LEAST_PER_CLASS * len(search.data.classes)),
        )
        if len(pool) >= 1.5 * wanted:
            rows = stable_subset(pool, wanted)
            self.subset = replace(search.data, train=pool.take(rows), val=pool.take(slice(0)))
        self.by_backbone: dict[BackboneInfo, Probe] = {}
        self._best: Probe | None = None
        self.is_out_of_domain = False
        """Whether the classes differ in ways that pretraining on photos did not teach."""

    @property
    def best(self) -> Scored | None:
        return self._best.scored if self._best else None

    @property
    def has_headroom(self) -> bool:
        """Whether the probes leave enough errors for other kinds of model to be worth trying."""
        if self.best is None:
            return True
        return len(self.best.held_out) > 0 and self.best.error > _LITTLE_TO_GAIN

    def attempt(
        self, backbone: BackboneInfo, size: int, head: str = "softmax", lead: float = 0
    ) -> Scored | Failure:
        """Try a probe. It replaces the best so far if it is ahead by `lead` standard errors."""
        candidate = candidates.probe(backbone, size, head, balance=self.balance)
        scored = self.search.attempt(candidate, self.subset)
        if isinstance(scored, Failure) or (self.best and not self.search.can_finish(scored)):
            return scored
        probe, rival = Probe(backbone, size, candidate, scored), self.by_backbone.get(backbone)
        if rival is None or scored.lead_over(rival.scored) > lead:
            self.by_backbone[backbone] = probe
        if self.best is None or scored.lead_over(self.best) > lead:
            if self.search.fallback is self.best:
                self.search.fallback = scored
            self._best = probe
        return scored

    def try_larger_sizes(self, backbone: BackboneInfo, last: Scored) -> None:
        """Try two larger sizes, the second only if the first gains much.

        Larger input nearly always helps, so where it is cheap it wins a tie.
        """
        lead = -1 if self.subset is self.search.data else 1
        larger_sizes = backbone.sizes[1:]
        for size in (
            larger_sizes[-2:] if self.subset.format.side >= LARGE_SIDE else larger_sizes[:2]
        ):
            count = len(last.held_out)
            if not count or wilson_interval(round(last.error * count), count)[1] < _NOTHING_TO_GAIN:
                return
            larger = self.attempt(backbone, size, lead=lead)
            if isinstance(larger, Failure) or last.error - larger.error < _GAIN_FOR_NEXT_SIZE:
                return
            last = larger

    def try_other_heads(self) -> None:
        """Try kNN and an RBF SVM on the best features, and set `is_out_of_domain`.

        Where the class is what stands out in a picture, kNN does nearly as well as softmax.
        """
        if not (self._best and self.has_headroom):
            return
        backbone, size, _, plain = self._best
        knn = self.attempt(backbone, size, "knn", lead=2)
        self.attempt(backbone, size, "rbf", lead=1)
        knn_fails = isinstance(knn, Scored) and knn.error > plain.error + _KNN_ERROR_GAP
        self.is_out_of_domain = knn_fails and plain.result.feature_view == ALL

    def refit_best(self) -> Scored:
        """Refit the best probe on all images, or keep the subset's fit if time is short."""
        assert self._best
        _, _, candidate, best = self._best
        if self.subset is self.search.data:
            return best
        if isinstance(whole := self.search.attempt(candidate), Scored):
            return whole
        self.search.log.note(
            f"The budget let {best.name} learn from only {len(self.subset.pool):,} images. "
            "Its recipe would learn from all."
        )
        best.data = self.search.data
        return best


def stable_subset(images: ImageSet, wanted: int) -> Tensor:
    """Pick about `wanted` rows, in the classes' proportions but with some of even the rarest.

    They are chosen by content, so most stay the same when images are added.
    """
    quotas = (images.class_counts() * (wanted / len(images))).ceil().clamp_min(_LEAST_PER_CLASS)
    ranks = ranks_by(images.pixel_hashes.argsort(stable=True), images.strata)
    return (ranks < quotas[images.strata]).nonzero()[:, 0]
