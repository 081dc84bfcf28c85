"""One run of a study: what it takes, what it leaves, and how that is kept."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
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
from convnetlab.utils.errors import DivergedError
from convnetlab.utils.files import as_path, write_files
from convnetlab.utils.seeding import global_stream
from convnetlab.utils.tensor_files import UNREADABLE, read_tensors, tensor_bytes

_FILTERS_KEPT = 32
_IMAGES_ATTACKED = 500


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    seed: int
    budgets: tuple[float, ...] = ()

    def digest(self) -> str:
        facts = json.dumps([self.recipe.settings(), self.seed, self.budgets], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:24]


@dataclass(frozen=True, eq=False)
class Trial:
    facts: dict[str, Any]
    """`history`, `cost`, `filters` and `standing`; or, if the run diverged, only `problem`."""
    test_probabilities: Tensor = field(default_factory=lambda: torch.empty(0))
    val_probabilities: Tensor = field(default_factory=lambda: torch.empty(0))


def run_trial(job: Job, data: Splits, context: RunContext) -> Trial:
    """Depends on nothing but its arguments, so any executor can run it anywhere."""
    checkpoints = context.checkpoints and context.checkpoints / job.digest()
    try:
        context = replace(
            with_sources(context, [job.recipe]), seed=job.seed, checkpoints=checkpoints
        )
        result = fit_model(job.recipe, data, context)
    except DivergedError as error:
        return Trial({"problem": str(error)})
    test, cost = result.predict(data.test, context), result.measure_cost(data.test)
    layer = first_convolution(result.model)
    filters = (
        layer.weight[:_FILTERS_KEPT].cpu().double().round(decimals=3).tolist() if layer else []
    )
    facts = {"history": result.history, "cost": cost, "filters": filters}
    if job.budgets:
        sample = attacked(data)
        standing, _ = robustness_curve(result.model, sample.images, sample.labels, job.budgets)
        facts["standing"] = standing.int().tolist()
    rows = find_rows(data.pool.ids, result.held_out.ids)[len(data.train) :]
    val = torch.full((len(rows), len(data.classes)), data.task.chance)  # for any not held out
    val[rows >= 0] = result.held_out.outputs[rows[rows >= 0]]
    return Trial(facts, test.outputs, val)


def attacked(data: Splits) -> ImageSet:
    """The test images on which every variant is attacked."""
    return data.test.sample(_IMAGES_ATTACKED, 0, "attacked")


class TrialCache:
    """Finished trials, each filed under a digest of all that went into it."""

    def __init__(self, folder: Path, data: Splits, module: CustomModel | None) -> None:
        self.folder = folder
        with global_stream(0, "initialisation"):
            net = CustomNet(module) if module else nn.Identity()
        self._digest = hashlib.sha256(digest_of(net, version("convnetlab"), data.digest()).encode())

    def get(self, job: Job) -> Trial | None:
        """A file that is missing or damaged only means that the trial runs again."""
        with suppress(*UNREADABLE):
            tensors, facts, _ = read_tensors(self._path(job))
            return Trial(json.loads(facts), tensors["test"], tensors["val"])
        return None

    def put(self, job: Job, trial: Trial) -> None:
        tensors = {"test": trial.test_probabilities, "val": trial.val_probabilities}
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
