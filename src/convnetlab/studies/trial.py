"""One run of a study: what it takes, what it leaves, and how that is kept."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from math import ceil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from convnetlab.attacks.runner import robustness_curve
from convnetlab.data.image_set import ImageSet, Splits
from convnetlab.models.backbones.earlier_run import RunBackbone
from convnetlab.models.modules import digest_of, first_convolution
from convnetlab.models.nets.custom import CustomModel, CustomNet
from convnetlab.runs.folder import WEIGHTS
from convnetlab.runs.provenance import with_sources
from convnetlab.tasks.predictions import find_rows
from convnetlab.training.context import RunContext
from convnetlab.training.fit_model import fit_model
from convnetlab.training.recipe import Recipe
from convnetlab.training.result import FitResult
from convnetlab.utils.errors import DivergedError, TooLargeError
from convnetlab.utils.files import as_path, write_files
from convnetlab.utils.seeding import global_stream
from convnetlab.utils.tensor_files import UNREADABLE, read_tensors, tensor_bytes

SEEDS_WITH_CURVES = 2
"""Only so many of a variant's runs measure learning curves, which take a fifth of a short run."""

_FILTERS_KEPT = 32
_IMAGES_ATTACKED = 500
_SPARE_IMAGES_SCORED = 2000


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    seed: int
    epsilons: tuple[float, ...] = ()
    """The strengths of the attacks under which it is scored too."""
    is_tuning: bool = False
    """Whether it serves a choice. It then never sees the test set."""
    has_curves: bool = False

    def digest(self) -> str:
        text = json.dumps(vars(self) | {"recipe": self.recipe.settings()}, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:24]


@dataclass(frozen=True, eq=False)
class Trial:
    facts: dict[str, Any]
    """`history`, `cost` and `filters`, with `robust_masks` if it was attacked. For tuning,
    `history`, `loss` and `accuracy`. If it failed, only `diverged` or `refused`, with the reason.
    """
    test_outputs: Tensor = field(default_factory=lambda: torch.empty(0))
    val_outputs: Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def has_failed(self) -> bool:
        return "history" not in self.facts


def run_trial(job: Job, data: Splits, context: RunContext) -> Trial:
    """Fit and score one recipe. It needs only its arguments, so any executor can run it."""
    context = replace(
        with_sources(context, [job.recipe]),
        seed=job.seed,
        checkpoints=context.checkpoints and context.checkpoints / job.digest(),
        curve_points=context.curve_points if job.has_curves else 1,
    )
    try:
        result = fit_model(job.recipe, data, context)
    except DivergedError as error:
        return Trial({"diverged": str(error)})
    except TooLargeError as error:
        return Trial({"refused": str(error)})
    facts: dict[str, Any] = {"history": result.history}
    if job.is_tuning:
        return Trial(facts | _validate(result, job, data, context))

    test, layer = result.predict(data.test, context), first_convolution(result.model)
    filters = (
        layer.weight[:_FILTERS_KEPT].cpu().double().round(decimals=3).tolist() if layer else []
    )
    facts |= {"cost": result.measure_cost(data.test), "filters": filters}
    if job.epsilons:
        sample = attacked(data)
        masks, _ = robustness_curve(result.model, sample.images, sample.labels, job.epsilons)
        facts["robust_masks"] = masks.int().tolist()
    rows = find_rows(data.pool.ids, result.held_out.ids)[len(data.train) :]
    val = torch.full((len(rows), len(data.classes)), data.task.chance)  # for any not held out
    val[rows >= 0] = result.held_out.outputs[rows[rows >= 0]]
    return Trial(facts, test.outputs, val)


def _validate(result: FitResult, job: Job, data: Splits, context: RunContext) -> dict[str, float]:
    """Score a run on its held-out images, and on training images that its subset left unused."""
    used, held_out = job.recipe.data.subset(data.train, job.seed), result.held_out
    is_spare = ~torch.isin(data.train.group_ids, used.group_ids)
    is_spare &= ~torch.isin(data.train.ids, data.known_ids)
    if is_spare.any():
        rows = is_spare.nonzero()[:, 0]
        rows = rows[:: ceil(len(rows) / _SPARE_IMAGES_SCORED)]
        held_out += result.predict(data.train.take(rows), context)
    if not len(held_out):
        return {}
    losses = data.task.squared_errors(held_out.outputs, held_out.labels)
    return {"loss": losses.mean().item(), "accuracy": held_out.is_right.double().mean().item()}


def attacked(data: Splits) -> ImageSet:
    """Select the test images on which every variant is attacked."""
    return data.test.sample(_IMAGES_ATTACKED, 0, "attacked")


class TrialCache:
    """Finished trials, each filed under a digest of all that went into it."""

    def __init__(self, folder: Path, data: Splits, module: CustomModel | None) -> None:
        self.folder = folder
        with global_stream(0, "initialisation"):
            net = CustomNet(module) if module else nn.Identity()
        self._digest = hashlib.sha256(digest_of(net, version("convnetlab"), data.digest()).encode())

    def get(self, job: Job) -> Trial | None:
        """Read a job's trial. If its file is missing or damaged, it simply runs again."""
        with suppress(*UNREADABLE):
            tensors, facts, _ = read_tensors(self._path(job))
            return Trial(json.loads(facts), tensors["test"], tensors["val"])
        return None

    def put(self, job: Job, trial: Trial) -> None:
        tensors = {"test": trial.test_outputs, "val": trial.val_outputs}
        write_files({self._path(job): tensor_bytes(tensors, json.dumps(trial.facts))})

    def _path(self, job: Job) -> Path:
        digest, settings = self._digest.copy(), job.recipe.settings()
        digest.update(job.digest().encode())
        net = job.recipe.net
        source = str(as_path(net.folder) / WEIGHTS) if isinstance(net, RunBackbone) else None
        for name in (settings.get("filters"), settings.get("weights"), source):
            if isinstance(name, str) and as_path(name).is_file():
                digest.update(as_path(name).read_bytes())
        return self.folder / f"{digest.hexdigest()[:24]}.safetensors"
