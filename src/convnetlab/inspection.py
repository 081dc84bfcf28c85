"""Saliency and attacks on the sample of test images that a run keeps, for its report."""

from math import inf

import torch

from convnetlab.attacks.budget import LEVEL
from convnetlab.attacks.campaign import robustness_curve
from convnetlab.blueprint import Blueprint
from convnetlab.device import Hardware
from convnetlab.evidence import Inspection
from convnetlab.freezing import copy_of
from convnetlab.pixels import as_bytes
from convnetlab.run import Run
from convnetlab.saliency.maps import explain

FEWEST_FOR_A_CURVE = 30

_LEVELS = (0, 1, 2, 4, 8)
_EXPLAINED = 4  # of the right predictions, and of the wrong ones
_SHARE_OF_THE_FIT = 0.08
_CHEAP_MULTIPLY_ADDS = 30e6
_PASSES_AN_IMAGE = 15  # typical for the quick attack, since most images fall early


def inspect(run: Run, hardware: Hardware, *, full: bool = False) -> Inspection:
    """The quick form adds little to the time of `fit`. The full one uses the strongest attack."""
    model, evidence = copy_of(run.model, frozen=True).to(hardware.device), run.evidence
    count = None if full else _quick_count(run)
    images, rows = evidence.samples[:count], evidence.sample_rows[:count]
    labels = evidence.test_labels[rows]
    options = {"method": "auto"} if full else {"method": "pgd", "steps": 5}
    standing, attack = robustness_curve(
        model, images, labels, [n * LEVEL for n in _LEVELS], **options
    )

    fallen = (standing[0] & ~standing[-1]).nonzero()[:, 0]
    example = fallen[standing.sum(0)[fallen].argsort(stable=True)[:1]]  # the first to fall, if any
    right = standing[0].nonzero()[:_EXPLAINED, 0]
    wrong = evidence.test_probabilities.argmax(1)[evidence.mistake_rows]
    is_wrong = wrong != evidence.test_labels[evidence.mistake_rows]
    explained = torch.cat([images[right], evidence.mistakes[is_wrong]])
    answers = torch.cat([labels[right], wrong[is_wrong]])
    return Inspection(
        full=torch.tensor(full),
        levels=torch.tensor(_LEVELS),
        standing=standing,
        explained=explained,
        explained_rows=torch.cat([rows[right], evidence.mistake_rows[is_wrong]]),
        maps=explain(model, explained, answers, method=saliency_method(run.record)).half(),
        original=images[example],
        adversarial=as_bytes(attack.images[example]),
        probabilities=torch.stack([attack.clean_logits[example], attack.logits[example]]).softmax(
            2
        ),
    )


def has_curve(inspection: Inspection) -> bool:
    """Whether enough images were attacked to speak of an accuracy, or all that were asked for."""
    return inspection.standing.shape[1] >= FEWEST_FOR_A_CURVE or bool(inspection.full)


def seconds_to_inspect(run: Run) -> float:
    """A generous guess, for the quick form."""
    maps = 2 * _EXPLAINED * (3 if saliency_method(run.record) == "gradcam" else 150)
    passes = 2 * _PASSES_AN_IMAGE * _quick_count(run) + maps
    return 1 + passes / run.record.cost.get("predictions_per_second", inf)


def _quick_count(run: Run) -> int:
    """Enough images for a curve if that is cheap, and otherwise a few for the pictures."""
    cost = run.record.cost
    affordable = int(_SHARE_OF_THE_FIT * cost["passes"] / _PASSES_AN_IMAGE)
    if cost["multiply_adds"] < _CHEAP_MULTIPLY_ADDS:
        affordable = max(affordable, FEWEST_FOR_A_CURVE)
    return min(affordable, 200) if affordable >= FEWEST_FOR_A_CURVE else _EXPLAINED + 2


def saliency_method(blueprint: Blueprint) -> str:
    """Grad-CAM is cheap, but too coarse for small images and no use for dense nets."""
    parts = _leaves(blueprint)
    recipes = [part.recipe or {} for part in parts]
    dense = any(r["model"] in {"mlp", "custom"} or r.get("equal_mlp") for r in recipes)
    return "smoothgrad" if dense or max(min(part.size) for part in parts) < 96 else "gradcam"


def _leaves(blueprint: Blueprint) -> list[Blueprint]:
    """The nets that it is made of."""
    if blueprint.source:
        return _leaves(blueprint.source)
    return [leaf for member in blueprint.members for leaf in _leaves(member)] or [blueprint]
