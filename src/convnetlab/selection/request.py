"""The arguments of `fit` that describe the model, merged into one table of settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from convnetlab.models.backbones.catalogue import backbones
from convnetlab.models.nets.custom import CustomModel
from convnetlab.models.registry import NETS
from convnetlab.runs.run import Run
from convnetlab.training.recipe import Recipe, merge, read_recipe
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import StrPath
from convnetlab.utils.settings import Table

RecipeSource = Recipe | Mapping[str, Any] | StrPath | None
ModelChoice = StrPath | Run | CustomModel | None
"""A net's name, `timm/NAME`, an earlier run, or a user's own module."""

_MEMBERS, _WEIGHTED = "members", "weighted"


@dataclass(frozen=True)
class Request:
    """The settings that were given. Those that were not are for the search to choose."""

    settings: Table
    module: CustomModel | None = None

    @classmethod
    def of(cls, recipe: RecipeSource, model: ModelChoice, changes: Mapping[str, Any]) -> Self:
        """Merge `fit`'s arguments: `model` and `changes` override the recipe."""
        if isinstance(model, Run):
            if model.path is None:
                raise InputError("To start from a run, save it first: run.save(folder).")
            model.check_stored()
            model = model.path
        module = model if callable(model) else None
        name = "custom" if module is not None else str(model) if model else None
        changes = {**changes, "model": name} if name else changes
        base: Mapping[str, Any]
        if isinstance(recipe, Recipe) and name != "auto":
            return cls(recipe.change(**changes).settings(), module)
        if isinstance(recipe, Mapping):
            base = recipe.distinctive_settings() if isinstance(recipe, Recipe) else recipe
        elif recipe in NETS:
            base = {"model": recipe}  # so that its usual settings are still suited to the data
        else:
            base = read_recipe(recipe) if recipe else {}
        return cls(merge(base, changes), module)

    @property
    def is_ensemble(self) -> bool:
        return _MEMBERS in self.settings

    @property
    def is_weighted(self) -> bool:
        """Whether an ensemble's members get weights, from their held-out predictions."""
        return self.settings.get(_WEIGHTED) is True

    @property
    def names_a_model(self) -> bool:
        return self.is_ensemble or self.settings.get("model", "auto") != "auto"

    def recipes(self) -> list[Recipe]:
        """Return the recipes of the models that it names, before they are suited to any data."""
        if not self.is_ensemble:
            return [Recipe(**self.settings)] if self.names_a_model else []
        members = self.settings[_MEMBERS]
        if others := self.settings.keys() - {_MEMBERS, _WEIGHTED}:
            raise InputError(
                f"An ensemble's recipe takes '{min(others)}' only inside its [[members]]."
            )
        if not (
            isinstance(members, list) and members and all(isinstance(m, Mapping) for m in members)
        ):
            raise InputError("Give each of an ensemble's recipes as a [[members]] table.")
        if not isinstance(self.settings.get(_WEIGHTED, False), bool):
            raise InputError("The setting 'weighted' is true or false.")
        return [Recipe(**member) for member in members]

    def validate(self) -> None:
        """Raise if the settings suit no model that could be chosen. This needs no data."""
        if self.names_a_model:
            self.recipes()
            return
        errors = []
        for model in ("fastnet", backbones("first")[0].model):
            try:
                Recipe(**self.settings | {"model": model})
                return
            except InputError as error:
                errors.append(error)
        raise min(errors, key=lambda error: "does not apply" in str(error))
