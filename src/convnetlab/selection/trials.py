"""The trials of one search: what they may cost, what they may download, and what they give."""

import logging
from math import inf

from convnetlab.data.image_set import Splits
from convnetlab.models.backbones.base import Backbone
from convnetlab.selection.candidates import Candidate
from convnetlab.selection.pool import Pool, recipe_of
from convnetlab.selection.scoring import Failure, Scored
from convnetlab.selection.search import CANDIDATE_FAILURES, ModelSearch
from convnetlab.training.regularisers.geometry import Flip, Translate
from convnetlab.utils.errors import UnavailableError

logger = logging.getLogger(__name__)

_SECONDS_FOR_A_TRIAL = 11  # with less, one that fails would leave no time for another
_MOST_SPEED_UP = 3  # by which a larger net may do more multiply-adds a second
_TTA_VIEWS = 10
_TTA_LEAD, _TTA_GAIN = 2, 0.005  # in standard errors and in accuracy, for it to be kept
_TTA_BEST_CASE = 0.6  # of the error


class Trials:
    """A runner that puts candidates into a `Pool`, within an allowance of work."""

    def __init__(self, search: ModelSearch, *, tries_tta: bool) -> None:
        self.search, self.pool, self.tries_tta = search, Pool(search), tries_tta
        self.work_left = inf
        self._seconds_per_work = 0.0  # of the last probe; measured only under a budget
        self._download_has_failed = False
        self._too_costly: list[str] = []

    @property
    def has_time(self) -> bool:
        return self.search.seconds_left() > _SECONDS_FOR_A_TRIAL

    def attempt(self, candidate: Candidate, subset: Splits | None = None) -> Scored | Failure:
        """Try a candidate, unless its download has no hope or could overrun a budget."""
        is_timed = self.search.context.deadline.is_set and self.pool.best
        if (self._download_has_failed or is_timed) and needs_download(candidate):
            why = (
                "Others failed to load"
                if self._download_has_failed
                else "A budget allows no download"
            )
            error = UnavailableError(f"Its weights are not at hand. {why}.")
            return self.search.pass_over(candidate.name, error)
        outcome = self.search.attempt(candidate, subset)
        if isinstance(outcome, Scored) and not candidate.recipe.training:
            images = len(self.search.data.pool) + len(self.search.data.test)
            self._seconds_per_work = outcome.seconds_per_image * images / candidate.work
        if lacks_weights(outcome) and not self._download_has_failed:
            logger.warning(f"Without pretrained weights for {candidate.name}, less is left to try.")
            self.search.log.notes.append("Some pretrained weights could not be downloaded.")
            self._download_has_failed = True
        return outcome

    def fit(self, candidate: Candidate) -> bool:
        """Fit a candidate into the pool, whatever its work. Return whether that succeeded."""
        if isinstance(outcome := self.attempt(candidate), Failure):
            return False
        is_from_scratch = not candidate.recipe.net.is_trained
        self.pool.add(
            self._with_tta_if_better(outcome) if is_from_scratch and self.tries_tta else outcome
        )
        return True

    def admit(self, candidate: Candidate) -> bool:
        """Say whether there is work and time left for a candidate, and note a lack of work."""
        if candidate.work > self.work_left:
            self._too_costly.append(candidate.name)
            return False
        # Merely loading a large net, to find that it is too slow, would take seconds.
        least_seconds = candidate.work * self._seconds_per_work / _MOST_SPEED_UP
        return self.has_time and least_seconds < self.search.seconds_left()

    def spend_on(self, candidate: Candidate) -> bool:
        """Fit a candidate if it is admitted, and take its work off the allowance."""
        if is_fitted := self.admit(candidate) and self.fit(candidate):
            self.work_left -= candidate.work
        return is_fitted

    def winner(self) -> Scored:
        """Conclude the search, or raise the last failure if nothing could be fitted."""
        log = self.search.log
        if not self.pool.best:
            raise next(one for one in reversed(log.outcomes) if isinstance(one, Failure)).error
        self.pool.choose()  # again, since time has passed
        if not len(self.pool.best.held_out):
            log.note("With too few images to compare models, the usual best is used.")
        if self._too_costly:
            log.note(f"This effort left no room for {'; '.join(self._too_costly)}.")
        log.note(f"Chosen: {self.pool.best.name}.")
        return self.pool.best

    def _with_tta_if_better(self, net: Scored) -> Scored:
        """Add test-time augmentation only if it clearly wins, since it slows predictions a lot."""
        search, recipe, rival = self.search, recipe_of(net), self.pool.best
        has_views = recipe.regulariser(Flip).flip or recipe.regulariser(Translate).active
        seconds = _TTA_VIEWS * net.seconds_per_image * (len(net.held_out) + len(search.data.test))
        is_late = seconds > search.seconds_left() - search.seconds_to_finish(rival or net)
        if not has_views or is_late or (rival and _TTA_BEST_CASE * net.error > rival.error):
            return net
        try:
            averaged = search.with_tta(net)
        except CANDIDATE_FAILURES:
            return net
        is_better = averaged.lead_over(net) > _TTA_LEAD and averaged.error < net.error - _TTA_GAIN
        return averaged if is_better else net


def needs_download(candidate: Candidate) -> bool:
    return isinstance(candidate.recipe.net, Backbone) and candidate.recipe.net.needs_download()


def lacks_weights(outcome: Scored | Failure) -> bool:
    return isinstance(outcome, Failure) and isinstance(outcome.error, UnavailableError)
