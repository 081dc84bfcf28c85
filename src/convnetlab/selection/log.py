"""The record of a search: what it tried and what it concluded, for the run and its report."""

import logging

from convnetlab.runs.record import Attempt
from convnetlab.selection.scoring import Failure, Scored
from convnetlab.tasks.predictions import on_shared_images

logger = logging.getLogger(__name__)


class SearchLog:
    """The notes of a search, and the outcome of each candidate."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.outcomes: list[Scored | Failure] = []

    def note(self, text: str) -> None:
        """Record a conclusion, and log it for the user."""
        logger.info(text)
        self.notes.append(text)

    def attempts(self, winner: Scored) -> tuple[Attempt, ...]:
        """Compare each candidate with the winner, for run.json. Return () if there was only one."""
        outcomes = self.outcomes + [winner] * (winner not in self.outcomes)
        return tuple(_attempt(one, winner) for one in outcomes) if len(outcomes) > 1 else ()


def _attempt(outcome: Scored | Failure, winner: Scored) -> Attempt:
    if isinstance(outcome, Failure):
        return Attempt(name=outcome.name, outcome=outcome.reason)
    if not len(outcome.held_out):
        return Attempt(name=outcome.name, outcome=_verdict(outcome, winner))
    return Attempt(
        name=outcome.name,
        accuracy=1 - outcome.error,
        loss=outcome.losses_of(outcome.held_out).mean().item(),
        count=len(outcome.held_out),
        seconds=outcome.result.seconds,
        outcome=_verdict(outcome, winner),
    )


def _verdict(scored: Scored, winner: Scored) -> str:
    if scored is winner:
        return "Chosen."
    if any(scored.result is member for member in winner.result.members):
        return "A member of the chosen ensemble."
    if len(scored.data.pool) < len(winner.data.pool):
        return f"A first look, on {len(scored.data.pool):,} of the images."
    own, winners = on_shared_images([scored.held_out, winner.held_out])
    if not len(own):
        return "It could not be compared."
    lead = winner.lead_over(scored)
    verdict = "Clearly behind" if lead > 2 else "Behind" if lead > 0 else "About level"
    verdict += f": the chosen one gets {1 - winner.error_of(winners):.1%}"
    if len(own) < len(scored.held_out):
        verdict += f" against its {1 - scored.error_of(own):.1%} on {len(own):,}"
    return f"{verdict} of the same images."
