"""From a request to a fitted model: the one that it names, or the one that the policy finds."""

import logging

from convnetlab.models.backbones.catalogue import backbones
from convnetlab.selection.candidates import Candidate
from convnetlab.selection.defaults import default_balance, is_photo_sized, recipe_for_data
from convnetlab.selection.effort import Effort
from convnetlab.selection.policy import Policy
from convnetlab.selection.proxy import run_proxy
from convnetlab.selection.request import Request
from convnetlab.selection.scoring import Scored
from convnetlab.selection.search import ModelSearch
from convnetlab.training.recipe import Recipe

logger = logging.getLogger(__name__)


def select_model(request: Request, search: ModelSearch, effort: Effort) -> Scored:
    """Fit the model that a request describes or, if it leaves that open, the best one."""
    data, given = search.data, dict(request.settings)
    if request.is_ensemble:
        recipes = request.recipes()
        members = [_run_as_given(r, search, recipes[:n].count(r)) for n, r in enumerate(recipes)]
        return search.ensemble(members, weighted=request.is_weighted)
    if not request.names_a_model:
        if given.keys() <= {"model", "balance"}:
            return Policy(search, effort, given.get("balance", default_balance(data))).best()
        given["model"] = backbones("first")[0].model if is_photo_sized(data) else "fastnet"
        search.log.note(
            f"With settings given, no models are compared. Images of {data.format.height}×"
            f"{data.format.width} pixels get {given['model']}."
        )
    if given["model"] == "fastnet" and "flip" not in given:
        proxy = run_proxy(search)
        given["flip"] = bool(proxy and proxy.has_mirror_images)
    return _run_as_given(recipe_for_data(given, data), search)


def _run_as_given(recipe: Recipe, search: ModelSearch, seed_offset: int = 0) -> Scored:
    logger.info(f"Fitting {recipe.model} on {search.context.hardware}")
    return search.run(Candidate(recipe.model, recipe, seed_offset))
