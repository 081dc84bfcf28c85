"""The candidates that are still in the running, and the best model that they make."""

from convnetlab.selection.scoring import Scored
from convnetlab.selection.search import ModelSearch
from convnetlab.training.recipe import Recipe

_LEAST_SHARE = 0.1  # of an ensemble's weight, for which a member is worth its time
_ENSEMBLE_MAY_TRAIL = 0.5  # standard errors, since the best single model was picked by this score


class Pool:
    """The best candidate of each kind. Two heads on one backbone would only repeat its work."""

    def __init__(self, search: ModelSearch) -> None:
        self.search = search
        self._by_kind: dict[tuple[str, bool], Scored] = {}
        self.best: Scored | None = None
        """One of the candidates, or their ensemble."""

    @property
    def probes(self) -> list[Scored]:
        return [one for one in self._by_kind.values() if not recipe_of(one).training]

    @property
    def nets(self) -> list[Scored]:
        return [one for one in self._by_kind.values() if recipe_of(one).training]

    def add(self, new: Scored) -> None:
        """Take in a candidate, unless one of its kind is better."""
        kind = recipe_of(new).model, bool(recipe_of(new).training)
        if kind not in self._by_kind or new.lead_over(self._by_kind[kind]) > 0:
            self._by_kind[kind] = new
        self.choose()

    def choose(self) -> None:
        """Set `best` to the best model that there is time to test."""
        search, everyone = self.search, list(self._by_kind.values())
        quickest = min(everyone, key=lambda one: one.seconds_per_image)
        single, *others = members = list(filter(search.can_finish, everyone)) or [quickest]
        for other in others:
            single = other if other.lead_over(single) > 0 else single
        ensemble = self._ensemble(members)
        is_better = ensemble and ensemble.lead_over(single) > -_ENSEMBLE_MAY_TRAIL
        self.best = search.fallback = ensemble if ensemble and is_better else single

    def _ensemble(self, members: list[Scored]) -> Scored | None:
        """Weigh the members, and drop the lightest until all count and the whole is in time."""
        members = [member for member in members if len(member.held_out)]
        while len(members) > 1:
            ensemble = self.search.ensemble(members, weighted=True)
            weights = ensemble.result.spec.member_weights
            if min(weights) >= _LEAST_SHARE * sum(weights) and self.search.can_finish(ensemble):
                return ensemble
            del members[weights.index(min(weights))]
        return None


def recipe_of(scored: Scored) -> Recipe:
    assert scored.result.spec.recipe
    return scored.result.spec.recipe
