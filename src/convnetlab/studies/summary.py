"""From trials to effects, intervals and verdicts."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from convnetlab.data.image_set import ImageSet, Splits
from convnetlab.runs.record import library_versions
from convnetlab.studies.plan import ENSEMBLE, Plan
from convnetlab.studies.results import Study, Summary, Variant, Verdict
from convnetlab.studies.trial import Trial, attacked
from convnetlab.training.ensemble import accuracy_by_members
from convnetlab.training.history import mean_rows
from convnetlab.training.recipe import Recipe
from convnetlab.utils.stats import effect_interval

Outcome = Sequence[Trial] | str
"""A trial for each seed, or the reason why the variant was refused."""


def summarise(plan: Plan, data: Splits, outcomes: Mapping[str, Outcome]) -> Study:
    facts = {name: _facts(plan.variants[name], outcome) for name, outcome in outcomes.items()}
    finished = {
        name: outcome
        for name, outcome in outcomes.items()
        if not isinstance(outcome, str) and "verdict" not in facts[name]
    }
    test = {name: torch.stack([t.test_probabilities for t in ts]) for name, ts in finished.items()}
    val = {name: torch.stack([t.val_probabilities for t in ts]) for name, ts in finished.items()}
    by_members: list[dict[str, float]] = []
    if plan.ensemble and finished:
        by_seed = torch.stack(list(test.values()), 1)
        by_members = mean_rows(
            [accuracy_by_members(data.task, each, data.test.labels) for each in by_seed]
        )
        facts[ENSEMBLE] = _ensemble_facts([facts[name] for name in finished])
        test[ENSEMBLE], val[ENSEMBLE] = by_seed.mean(1), torch.stack(list(val.values())).mean(0)

    right = {name: _is_right(values, data.test) for name, values in test.items()}
    for name in right:
        facts[name] |= _comparison(name, plan.baseline, right, data.test.group_ids, len(facts) - 1)
        if len(data.val):
            facts[name]["val_accuracy"] = _is_right(val[name], data.val).mean().item()
    for place, eps in enumerate(plan.budgets):
        standing = {
            name: torch.tensor([trial.facts["standing"][place] for trial in trials]).double()
            for name, trials in finished.items()
        }
        for name in standing:
            comparisons = (len(facts) - 1) * len(plan.budgets)
            found = _comparison(
                name, plan.baseline, standing, attacked(data).group_ids, comparisons
            )
            del found["accuracies"]
            facts[name].setdefault("under_attack", []).append(found | {"eps": eps})
    summary = Summary(
        name=plan.name,
        question=plan.question,
        data=data.name,
        counts={split: len(images) for split, images in data.items()},
        test_groups=len(data.test.group_ids.unique()),
        seeds=plan.seeds,
        baseline=plan.baseline,
        variants=tuple(Variant(name=name, **known) for name, known in facts.items()),
        by_members=tuple(by_members),
        versions=library_versions(),
    )
    return Study(summary)


def verdict_of(interval: tuple[float, float]) -> Verdict:
    return "helps" if interval[0] > 0 else "hurts" if interval[1] < 0 else "no clear effect"


def _is_right(outputs: Tensor, images: ImageSet) -> Tensor:
    """Score outputs (seeds, images, classes) as ones and zeros."""
    return images.task.is_right(images.task.decide(outputs), images.labels).double()


def _comparison(
    name: str, baseline: str, right: Mapping[str, Tensor], groups: Tensor, comparisons: int
) -> dict[str, Any]:
    scores = {"accuracy": right[name].mean().item(), "accuracies": right[name].mean(1).tolist()}
    if name == baseline:
        return scores | {"verdict": "baseline", "effect": 0.0, "interval": (0.0, 0.0)}
    if baseline not in right:
        return scores | {"verdict": "no baseline"}
    differences = right[name] - right[baseline]
    interval = effect_interval(differences.numpy(), comparisons, groups.numpy())
    effect = differences.mean().item()
    return scores | {"verdict": verdict_of(interval), "effect": effect, "interval": interval}


def _facts(recipe: Recipe, outcome: Outcome) -> dict[str, Any]:
    facts: dict[str, Any] = {"settings": recipe.settings()}
    if isinstance(outcome, str):
        return facts | {"verdict": "refused", "note": outcome}
    if problems := [trial.facts["problem"] for trial in outcome if "problem" in trial.facts]:
        note = f"In {len(problems)} of {len(outcome)} runs: {problems[0]}"
        return facts | {"verdict": "diverged", "note": note}
    costs = [trial.facts["cost"] for trial in outcome]
    histories = [trial.facts["history"] for trial in outcome]
    [last] = mean_rows([history[-1:] or [{}] for history in histories])
    if recipe.training and recipe.training.copies > 1:
        equal = "steps" if recipe.training.schedule.steps else "epochs"
        facts["note"] = (
            f"It has {recipe.training.copies} times the examples, and ran equal {equal}."
        )
    return facts | {
        **{key: costs[0][key] for key in ("parameters", "multiply_adds", "layers")},
        **{
            key: fmean(c[key] for c in costs)
            for key in ("training_seconds", "predictions_per_second")
        },
        "images": costs[0]["training_images"],
        "steps": last.get("step"),
        "epochs": last.get("epoch"),
        "train_accuracy": last.get("train_accuracy"),
        "history": mean_rows(histories),
        "filters": outcome[0].facts["filters"],
    }


def _ensemble_facts(members: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    summed = ("parameters", "multiply_adds", "training_seconds")
    note = f"The mean of the {len(members)} nets' probabilities."
    return {"note": note} | {key: sum(member[key] for member in members) for key in summed}
