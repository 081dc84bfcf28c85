"""From a finished comparison to the record of a study."""

import json
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import tomli_w
import torch
from torch import Tensor

from convnetlab.runs.record import library_versions
from convnetlab.studies.comparison import Comparison
from convnetlab.studies.effects import Effect
from convnetlab.studies.plan import ENSEMBLE, Plan
from convnetlab.studies.remarks import describe_baseline, with_remarks
from convnetlab.studies.results import Summary, Sweep, Variant
from convnetlab.studies.stopping import verdict_of
from convnetlab.studies.trial import SEEDS_WITH_CURVES, Trial
from convnetlab.training.ensemble import accuracy_by_members
from convnetlab.training.history import History, mean_rows
from convnetlab.training.recipe import Recipe
from convnetlab.utils.settings import Table

_COSTS_THAT_ADD = ("parameters", "multiply_adds", "training_seconds")


def summarise(comparison: Comparison, notes: Sequence[str], sweeps: Mapping[str, Sweep]) -> Summary:
    """Describe each variant, say why where a verdict may surprise, and pick one for use."""
    plan, data, finished = comparison.plan, comparison.data, comparison.finished
    fields: dict[str, dict[str, Any]] = {
        name: _describe(plan.variants[name].recipe, trials) | {"sweep": sweeps.get(name)}
        for name, trials in comparison.trials.items()
    }
    by_members: History = []
    if plan.options.ensemble and finished:
        outputs = comparison.outputs("test")
        by_seed = torch.stack([outputs[name] for name in finished], 1)
        by_members = mean_rows(
            [accuracy_by_members(data.task, s, data.test.labels) for s in by_seed]
        )
        fields[ENSEMBLE] = {key: sum(fields[n][key] for n in finished) for key in _COSTS_THAT_ADD}
        fields[ENSEMBLE]["note"] = f"The mean of the {len(finished)} nets' probabilities."

    val = comparison.correctness("val")
    for name, right in comparison.correctness("test").items():
        fields[name] |= _judge(plan, name, right, comparison.effects.get(name))
        fields[name]["accuracies"] = right.mean(1).tolist()
        fields[name]["val_accuracy"] = val[name].mean().item() if len(data.val) else None
    for (name, eps), mask in comparison.robust_masks.items():
        judged = _judge(plan, name, mask, comparison.effects_under_attack.get((name, eps)))
        fields[name].setdefault("under_attack", []).append(judged | {"eps": eps})

    plain = {name: Variant(name=name, **own) for name, own in fields.items()}
    baseline, within = plain[plan.baseline], plan.options.within
    variants = tuple(
        with_remarks(v, baseline, comparison.effects.get(v.name), within) for v in plain.values()
    )
    favoured, recipe = _favoured(plan, variants, len(data.train))
    return Summary(
        name=plan.name,
        question=plan.options.question,
        data=data.name,
        counts={split: len(images) for split, images in data.items()},
        test_groups=len(data.test.group_ids.unique()),
        seeds=max(map(len, comparison.trials.values())),
        within=within,
        baseline=plan.baseline,
        notes=(*describe_baseline(baseline, data), *notes),
        variants=variants,
        favoured=favoured,
        recipe=recipe,
        by_members=tuple(by_members),
        versions=library_versions(),
    )


def _judge(plan: Plan, name: str, right: Tensor, effect: Effect | None) -> dict[str, Any]:
    found: dict[str, Any] = {"accuracy": right.mean().item()}
    if name == plan.baseline:
        return found | {"verdict": "baseline", "effect": 0.0, "interval": (0.0, 0.0)}
    if effect is None:
        return found | {"verdict": "no baseline"}
    verdict = verdict_of(effect, plan.options.within)
    return found | {"verdict": verdict, "effect": effect.mean, "interval": effect.interval}


def _describe(recipe: Recipe, trials: Sequence[Trial]) -> dict[str, Any]:
    """Gather a variant's settings, cost and curves, or the reason why it has none."""
    fields: dict[str, Any] = {"settings": recipe.settings()}
    if reasons := [trial.facts["refused"] for trial in trials if "refused" in trial.facts]:
        return fields | {"verdict": "refused", "note": reasons[0]}
    if reasons := [trial.facts["diverged"] for trial in trials if trial.has_failed]:
        note = f"In {len(reasons)} of {len(trials)} runs: {reasons[0]}"
        return fields | {"verdict": "diverged", "note": note}
    costs = [trial.facts["cost"] for trial in trials]
    histories = [trial.facts["history"] for trial in trials]
    [last] = mean_rows([history[-1:] or [{}] for history in histories])
    if recipe.training and recipe.training.copies > 1:
        equal = "steps" if recipe.training.schedule.steps else "epochs"
        fields["note"] = (
            f"It has {recipe.training.copies} times the examples, and ran equal {equal}."
        )
    return fields | {
        **{key: costs[0][key] for key in ("parameters", "multiply_adds", "layers")},
        **{
            key: fmean(c[key] for c in costs)
            for key in ("training_seconds", "predictions_per_second")
        },
        "images": costs[0]["training_images"],
        "steps": last.get("step"),
        "epochs": last.get("epoch"),
        "train_accuracy": last.get("train_accuracy"),
        "history": mean_rows(histories[:SEEDS_WITH_CURVES]),
        "filters": trials[0].facts["filters"],
    }


def _favoured(plan: Plan, variants: Sequence[Variant], images: int) -> tuple[str, str]:
    """Pick the variant that is best on validation. Return its name, and its recipe as TOML.

    One that is the baseline with other images does not compete, since the recipe is for all.
    """
    scored = [variant for variant in variants if variant.val_accuracy is not None]
    baseline = next((variant for variant in scored if variant.name == plan.baseline), None)
    rivals = [v for v in scored if not (baseline and _differs_only_in_images(v, baseline))]
    if not rivals:
        return "", ""
    best = max(rivals, key=lambda variant: variant.val_accuracy or 0)
    if best.name in plan.variants:
        recipe = _for_all_images(best, images)
    else:
        recipe = {"members": [_for_all_images(v, images) for v in scored if v is not best]}
    name = json.dumps(best.name, ensure_ascii=False)
    return best.name, f"# The variant {name}, for all images.\n{tomli_w.dumps(recipe)}"


def _differs_only_in_images(variant: Variant, baseline: Variant) -> bool:
    changed = {
        key for key, value in baseline.settings.items() if variant.settings.get(key) != value
    }
    amount = {"train_fraction", "per_class"}
    return bool(changed & amount) and changed <= amount | {"steps", "epochs"}


def _for_all_images(variant: Variant, images: int) -> Table:
    """Lift a variant's limit on the training images, and keep its number of epochs."""
    settings = variant.settings | {"train_fraction": 1.0, "per_class": 0}
    if settings.get("steps") and variant.images and variant.images < images:
        settings["steps"] = round(settings["steps"] * images / variant.images)
    return settings
