"""The fitting and scoring of candidates. `policy` decides which ones."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from convnetlab.data.image_set import Splits
from convnetlab.selection.budget import SECONDS_TO_SAVE, Fit, fit_in_time
from convnetlab.selection.candidates import Candidate
from convnetlab.selection.log import SearchLog
from convnetlab.selection.scoring import Failure, Scored
from convnetlab.training.context import RunContext
from convnetlab.training.ensemble import fit_ensemble
from convnetlab.training.fit_model import calibrate_net, fit_model
from convnetlab.training.result import FitResult
from convnetlab.utils.deadline import OutOfTimeError
from convnetlab.utils.errors import ConvnetlabError, DivergedError, TooLargeError, UnavailableError

logger = logging.getLogger(__name__)

CANDIDATE_FAILURES = (
    *(OutOfTimeError, UnavailableError, TooLargeError, DivergedError),
    *(RuntimeError, MemoryError),  # PyTorch's, such as running out of a GPU's memory
)
"""What ends one candidate, and not the search."""

_IMAGES_TIMED = 64


class ModelSearch:
    """A runner that fits candidates within the deadline, and logs them.

    With a `fit` that looks up recorded results, a policy is replayed without training.
    """

    def __init__(self, data: Splits, context: RunContext, fit: Fit = fit_model) -> None:
        self.data, self.context, self.fit = data, context, fit
        self.log = SearchLog()
        self.fallback: Scored | None = None
        """The best so far. Time is kept back to finish it."""

    def run(self, candidate: Candidate, subset: Splits | None = None) -> Scored:
        """Fit a candidate on the data, or on a subset of it, and score it."""
        data, reserve = subset or self.data, self.seconds_to_finish(self.fallback)
        context = replace(self.context, seed=self.context.seed + candidate.seed_offset)
        result = fit_in_time(self.fit, candidate.recipe, data, context, reserve)
        return self._scored(candidate, result, data)

    def attempt(self, candidate: Candidate, subset: Splits | None = None) -> Scored | Failure:
        """Run a candidate and log its score. If it fails, return a `Failure` instead of raising."""
        name = candidate.name
        try:
            scored = self.run(candidate, subset)
        except CANDIDATE_FAILURES as error:
            return self.pass_over(name, error)
        if count := len(scored.held_out):
            logger.info(f"{name}: {1 - scored.error:.1%} of {count:,} held-out images")
        else:
            logger.info(f"{name}: no image is left to judge it on")
        return scored

    def pass_over(self, name: str, error: Exception) -> Failure:
        """Record why a candidate has no result."""
        self.log.outcomes.append(failure := _failure(name, error))
        logger.info(f"Passed over {name}. {failure.reason}")
        return failure

    def with_tta(self, scored: Scored) -> Scored:
        """Score a trained net's weights again, with test-time augmentation."""
        assert scored.result.spec.recipe
        recipe = scored.result.spec.recipe.change(tta=True)
        result = calibrate_net(scored.result, recipe, self.data, self.context)
        return self._scored(Candidate(f"{scored.name}, with TTA", recipe), result, self.data)

    def ensemble(self, members: Sequence[Scored], *, weighted: bool) -> Scored:
        """Build and score an ensemble of fitted candidates."""
        result = fit_ensemble(
            [member.result for member in members], self.data.format, weighted=weighted
        )
        name = "ensemble: " + " + ".join(member.name for member in members)
        notes = (f"{member.name}: {note}" for member in members for note in member.result.notes)
        result = replace(result, notes=tuple(notes))
        seconds = sum(member.seconds_per_image for member in members)
        return Scored(name, result, self.data, members[0].balance, seconds)

    def seconds_left(self) -> float:
        return self.context.deadline.seconds_left()

    def seconds_to_finish(self, scored: Scored | None) -> float:
        """Estimate the time to test this model and save the run."""
        return SECONDS_TO_SAVE + (scored.seconds_per_image * len(self.data.test) if scored else 0)

    def can_finish(self, scored: Scored) -> bool:
        """Say whether there is time left to test this model and save the run."""
        return self.seconds_to_finish(scored) < self.seconds_left()

    def _scored(self, candidate: Candidate, result: FitResult, data: Splits) -> Scored:
        scored = Scored(candidate.name, result, data, candidate.recipe.data.balance)
        if self.context.deadline.is_set:
            images = self.data.pool.images[:_IMAGES_TIMED]
            scored.seconds_per_image = result.model.predictor().seconds_per_image(images)
        self.log.outcomes.append(scored)
        return scored


def _failure(name: str, error: Exception) -> Failure:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    reason = "It would not fit the budget." if isinstance(error, OutOfTimeError) else cause
    if isinstance(error, ConvnetlabError):
        return Failure(name, error.with_traceback(None), reason)  # which frees its tensors
    return Failure(name, ConvnetlabError(f"{name} failed: {cause}"), reason)
