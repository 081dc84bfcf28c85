"""Comparing the variants' trials with the baseline's, on plain test images and under attack."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from convnetlab.data.image_set import ImageSet, Splits
from convnetlab.studies.effects import Effect, estimate_effects
from convnetlab.studies.plan import ENSEMBLE, Plan
from convnetlab.studies.stopping import needs_more_seeds
from convnetlab.studies.trial import Trial, attacked

Key = TypeVar("Key")


@dataclass(frozen=True, eq=False)
class Comparison:
    plan: Plan
    data: Splits
    trials: Mapping[str, Sequence[Trial]]
    """For each variant, a trial for each of its seeds."""
    looks: tuple[int, ...]
    """The numbers of seeds at which a variant could stop. Empty if the number was fixed."""

    @cached_property
    def finished(self) -> dict[str, Sequence[Trial]]:
        """The trials of the variants of which no run has failed."""
        return {n: own for n, own in self.trials.items() if not any(t.has_failed for t in own)}

    def outputs(self, split: str) -> dict[str, Tensor]:
        """Stack each variant's outputs for `test` or `val`, (seeds, images, classes)."""
        found = {
            name: torch.stack([getattr(trial, f"{split}_outputs") for trial in trials])
            for name, trials in self.finished.items()
        }
        if self.plan.options.ensemble and found:
            found[ENSEMBLE] = torch.stack(list(found.values())).mean(0)
        return found

    def correctness(self, split: str) -> dict[str, Tensor]:
        """Score each variant's answers as ones and zeros, (seeds, images)."""
        task, labels = self.data.task, getattr(self.data, split).labels
        outputs = self.outputs(split).items()
        return {name: task.is_right(task.decide(own), labels).double() for name, own in outputs}

    @cached_property
    def effects(self) -> dict[str, Effect]:
        """Of each variant but the baseline. Empty if that has failed."""
        right = self.correctness("test")
        return self._estimate(
            {
                name: (own, right.get(self.plan.baseline))
                for name, own in right.items()
                if name != self.plan.baseline
            },
            self.data.test,
        )

    @cached_property
    def robust_masks(self) -> dict[tuple[str, float], Tensor]:
        """For each variant and ε, the attacked images that are still right, (seeds, images)."""
        return {
            (name, eps): torch.tensor([t.facts["robust_masks"][place] for t in trials]).double()
            for name, trials in self.finished.items()
            for place, eps in enumerate(sorted(self.plan.options.attack))
        }

    @cached_property
    def effects_under_attack(self) -> dict[tuple[str, float], Effect]:
        masks, baseline = self.robust_masks, self.plan.baseline
        pairs = {
            (n, eps): (own, masks.get((baseline, eps)))
            for (n, eps), own in masks.items()
            if n != baseline
        }
        return self._estimate(pairs, attacked(self.data)) if pairs else {}

    def unsettled(self) -> list[str]:
        """List the variants that need more seeds. An ensemble needs them of all its members."""
        within, effects = self.plan.options.within, self.effects
        if self.plan.options.ensemble:
            is_open = ENSEMBLE in effects and needs_more_seeds(effects[ENSEMBLE], within)
            return list(self.finished) if is_open else []
        rows = [
            *effects.items(),
            *((name, e) for (name, _), e in self.effects_under_attack.items()),
        ]
        return list(
            dict.fromkeys(name for name, effect in rows if needs_more_seeds(effect, within))
        )

    def _estimate(
        self, pairs: Mapping[Key, tuple[Tensor, Tensor | None]], images: ImageSet
    ) -> dict[Key, Effect]:
        """Estimate one family of effects, each on the seeds that its variant has."""
        differences = {
            key: (own - base[: len(own)]).numpy()
            for key, (own, base) in pairs.items()
            if base is not None
        }
        effects = estimate_effects(list(differences.values()), images.group_ids.numpy(), self.looks)
        return dict(zip(differences, effects, strict=True))
