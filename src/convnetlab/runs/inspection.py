"""Saliency and attacks on the sample of test images that a run keeps, for its report."""

from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from convnetlab.attacks.norm_balls import LEVEL
from convnetlab.attacks.runner import robustness_curve
from convnetlab.models.classifier import Classifier
from convnetlab.models.modules import copy_of
from convnetlab.models.nets.classic import MLP
from convnetlab.models.nets.custom import Custom
from convnetlab.runs.evidence import Evidence
from convnetlab.runs.record import Record
from convnetlab.saliency.maps import explain
from convnetlab.training.spec import ModelSpec
from convnetlab.utils.device import Hardware
from convnetlab.utils.pixels import as_bytes
from convnetlab.utils.progress import ProgressCallback
from convnetlab.utils.tensor_files import read_tensors, tensor_bytes

FEWEST_FOR_A_CURVE = 30

_STORED_MASK = "standing"  # its name in the file
_LEVELS = (0, 1, 2, 4, 8)
_EXPLAINED = 4  # of the right predictions, and of the wrong ones
_SHARE_OF_THE_FIT = 0.08
_CHEAP_MULTIPLY_ADDS = 30e6
_PASSES_PER_IMAGE = 15  # typical for the quick attack, since most images are fooled early


@dataclass(frozen=True, eq=False)
class Inspection:
    """Saliency maps and attacks on a run's sample. It can be made again from the run."""

    full: Tensor
    levels: Tensor
    """Each ε, in levels of 255."""
    robust_mask: Tensor
    """(levels, images): which are still classified rightly."""
    explained: Tensor
    explained_rows: Tensor
    maps: Tensor
    original: Tensor
    """One image that was fooled, or none."""
    adversarial: Tensor
    probabilities: Tensor
    """For it, before and after."""

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_tensors(path).tensors
        return cls(robust_mask=stored.pop(_STORED_MASK), **stored)

    def to_bytes(self) -> bytes:
        tensors = dict(vars(self))
        return tensor_bytes({_STORED_MASK: tensors.pop("robust_mask"), **tensors})

    def has_curve(self) -> bool:
        """Say whether enough images were attacked to speak of an accuracy, or all that could be."""
        return self.robust_mask.shape[1] >= FEWEST_FOR_A_CURVE or bool(self.full)


def inspect(
    model: Classifier,
    record: Record,
    evidence: Evidence,
    hardware: Hardware,
    progress: ProgressCallback,
    *,
    full: bool = False,
) -> Inspection:
    """Explain and attack a run's sample: quickly, or in `full` with the strongest attack."""
    model = copy_of(model, frozen=True).to(hardware.device)
    count = None if full else _quick_count(record)
    images, rows = evidence.samples[:count], evidence.sample_rows[:count]
    labels = evidence.test.labels[rows]
    options = {"method": "auto"} if full else {"method": "pgd", "steps": 5}
    robust_mask, attack = robustness_curve(
        model, images, labels, [n * LEVEL for n in _LEVELS], progress=progress, **options
    )

    fooled = (robust_mask[0] & ~robust_mask[-1]).nonzero()[:, 0]
    # The image that is fooled at the smallest ε, if any.
    example = fooled[robust_mask.sum(0)[fooled].argsort(stable=True)[:1]]
    right = robust_mask[0].nonzero()[:_EXPLAINED, 0]
    wrong = evidence.test.answers[evidence.mistake_rows]
    is_wrong = ~evidence.test.is_right[evidence.mistake_rows]
    explained = torch.cat([images[right], evidence.mistakes[is_wrong]])
    answers = torch.cat([labels[right], wrong[is_wrong]])
    return Inspection(
        full=torch.tensor(full),
        levels=torch.tensor(_LEVELS),
        robust_mask=robust_mask,
        explained=explained,
        explained_rows=torch.cat([rows[right], evidence.mistake_rows[is_wrong]]),
        maps=explain(
            model, explained, answers, method=saliency_method(record), progress=progress
        ).half(),
        original=images[example],
        adversarial=as_bytes(attack.images[example]),
        probabilities=model.task.activate(
            torch.stack([attack.clean_logits, attack.logits])[:, example]
        ),
    )


def seconds_to_inspect(record: Record) -> float:
    """Estimate, generously, how long a quick inspection takes."""
    maps = 2 * _EXPLAINED * (3 if saliency_method(record) == "gradcam" else 150)
    passes = 2 * _PASSES_PER_IMAGE * _quick_count(record) + maps
    return 1 + passes / record.cost.get("predictions_per_second", inf)


def _quick_count(record: Record) -> int:
    """Choose how many images to attack: enough for a curve if that is cheap, or else a few."""
    cost = record.cost
    affordable = int(_SHARE_OF_THE_FIT * cost["passes"] / _PASSES_PER_IMAGE)
    if cost["multiply_adds"] < _CHEAP_MULTIPLY_ADDS:
        affordable = max(affordable, FEWEST_FOR_A_CURVE)
    return min(affordable, 200) if affordable >= FEWEST_FOR_A_CURVE else _EXPLAINED + 2


def saliency_method(spec: ModelSpec) -> str:
    """Choose Grad-CAM, which is cheap, or SmoothGrad.

    Grad-CAM is too coarse for small images and no use for dense nets.
    """
    parts = _base_specs(spec)
    recipes = [part.recipe for part in parts if part.recipe]
    dense = any(isinstance(r.net, MLP | Custom) or r.options.equal_mlp for r in recipes)
    return "smoothgrad" if dense or max(min(part.size) for part in parts) < 96 else "gradcam"


def _base_specs(spec: ModelSpec) -> list[ModelSpec]:
    """List the specs of the nets that a model is made of, through ensembles and source runs."""
    if spec.source:
        return _base_specs(spec.source)
    return [leaf for member in spec.members for leaf in _base_specs(member)] or [spec]
