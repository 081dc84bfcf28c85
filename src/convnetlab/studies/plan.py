"""A study's plan: a base recipe and named changes to it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from convnetlab.attacks.norm_balls import read_eps
from convnetlab.training.recipe import Recipe, loop_settings, merge, read_recipe
from convnetlab.utils.errors import InputError, some, unknown
from convnetlab.utils.files import StrPath
from convnetlab.utils.settings import Settings, Table, validate
from convnetlab.utils.toml_files import built_in_names, read_toml

ENSEMBLE = "ensemble"
MAX_VARIANTS = 1000

_PACKAGE = "convnetlab.studies.plans"
_SEEDS_A_STUDY = 10**7
_NOT_STRENGTHS = {"model", "widths", "kernels", "hidden", "norm_windows", "scales", "filters"}


class PlanFile(Settings):
    """The keys of a study's TOML file."""

    question: str = ""
    seeds: PositiveInt | None = None
    """A fixed number for every variant. By default, each goes on until it is settled."""
    max_seeds: Annotated[int, Field(ge=2)] | None = None
    within: Annotated[float, Field(gt=0, lt=100)] = 2
    """A difference of up to so many points counts as none."""
    seed: NonNegativeInt = 0
    """Another one repeats the study with other seeds."""
    baseline: str = ""
    """By default, the first variant."""
    tune: bool | None = None
    """Suit the rate and length to the data. By default, if the base sets neither."""
    fewest_images: NonNegativeInt = 0
    """Raise the base's `train_fraction`, up to a half, to keep so many training images."""
    largest_size: NonNegativeInt = 0
    """Nets that train from scratch work at no larger a size, unless one is set."""
    ensemble: bool = False
    """Also score the mean of all the variants' probabilities."""
    attack: tuple[Annotated[float, BeforeValidator(read_eps)], ...] = ()
    """Also score each run under PGD with these values of ε, in the L∞ norm."""
    recipe: str = ""
    """A built-in recipe or a recipe file, over which `base` is laid."""
    base: Table = Field(default_factory=dict)
    variants: dict[str, Table] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)


@dataclass(frozen=True)
class VariantPlan:
    settings: Table
    """The base's and its own. Of a list of strengths, they hold the first or the chosen one."""
    fixed: frozenset[str]
    """The settings that it or the caller gave, which are not suited to the data."""
    swept: str = ""
    """The setting for which it lists strengths, if any."""
    strengths: tuple[Any, ...] = ()

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(**self.settings)

    def change(self, **settings: Any) -> "VariantPlan":
        return replace(self, settings=merge(self.settings, settings))


@dataclass(frozen=True)
class Plan:
    name: str
    options: PlanFile
    """With `baseline` and `tune` filled in, and `base` laid over `recipe`."""
    variants: dict[str, VariantPlan]

    @property
    def baseline(self) -> str:
        return self.options.baseline

    def recipes(self) -> list[Recipe]:
        return [variant.recipe for variant in self.variants.values()]

    def seed(self, variant: str, repeat: int) -> int:
        """Give a run its seed. Variants share them, but an ensemble's members must differ."""
        if self.options.ensemble:
            repeat = repeat * MAX_VARIANTS + list(self.variants).index(variant)
        return self.options.seed * _SEEDS_A_STUDY + repeat

    def tuning_seed(self, repeat: int) -> int:
        """Give a seed that no scored run has, so that luck in tuning cannot flatter an effect."""
        return (self.options.seed + 1) * _SEEDS_A_STUDY - 1 - repeat


def built_in_studies() -> dict[str, str]:
    """List each built-in study's name with its question."""
    return {
        name: read_toml(name, "study", _PACKAGE)["question"] for name in built_in_names(_PACKAGE)
    }


def read_plan(
    source: StrPath | Mapping[str, Any] | Plan, changes: Mapping[str, Any], **options: Any
) -> Plan:
    """Validate every variant before any of them runs.

    `changes` are laid over the base, and those of `options` that are not None over the file's keys.
    """
    if isinstance(source, Plan):
        return source
    if isinstance(source, Mapping):
        name, content = "study", dict(source)
    else:
        name, content = Path(source).stem, read_toml(source, "study", _PACKAGE)
    given = {key: value for key, value in options.items() if value is not None}
    if "max_seeds" in given:
        content.pop("seeds", None)
    if given.keys() >= {"seeds", "max_seeds"}:
        raise InputError("Give a fixed number of seeds or a limit on them, not both.")
    file = validate(PlanFile, content | given)
    base = merge(read_recipe(file.recipe) if file.recipe else {}, file.base)
    tune = not base.keys() & {"lr", "steps", "epochs"} if file.tune is None else file.tune
    if changes.get("model", base.get("model")) != base.get("model"):
        base.pop("lr", None)  # one net's rate can wreck another, above all a pretrained one
    tables, variants = _variants(file), {}
    for_probes = {key: value for key, value in changes.items() if key not in loop_settings()}
    if idle := [key for key in changes if all(key in table for table in tables.values())]:
        raise InputError(
            f"Every variant sets its own '{idle[0]}', so changing it would do nothing."
        )
    probes = [
        name for name, own in tables.items() if _is_probe(merge(merge(base, for_probes), own))
    ]
    for variant, own in tables.items():
        # Beside nets that train, a setting such as --epochs is not meant to fine-tune the probes.
        own_changes = for_probes if variant in probes and len(probes) < len(tables) else changes
        try:
            variants[variant] = _plan_variant(
                merge(base, own_changes), own, frozenset({*own, *changes})
            )
        except InputError as error:
            raise InputError(f"In the variant '{variant}': {error}") from None
    baseline = file.baseline or next(iter(variants))
    if baseline not in variants:
        raise unknown("baseline", baseline, variants)
    if file.ensemble and ENSEMBLE in variants:
        raise InputError(f"With ensemble = true, no variant may be named '{ENSEMBLE}'.")
    return Plan(
        name, file.model_copy(update={"baseline": baseline, "tune": tune, "base": base}), variants
    )


def _is_probe(settings: Table) -> bool:
    with suppress(InputError):  # reported later, with the variant's name
        return _plan_variant({}, settings, frozenset()).recipe.training is None
    return False


def _plan_variant(base: Table, own: Table, fixed: frozenset[str]) -> VariantPlan:
    swept = [key for key, value in own.items() if _lists_strengths(key, value)]
    if len(swept) > 1:
        raise InputError(f"Only one setting may list strengths, not {some(swept)}. Use a [grid].")
    if "optimiser" in swept:
        raise InputError("Each optimiser has its own settings, so give each a variant of its own.")
    own = own | {
        key: [v.item() if isinstance(v, np.generic) else v for v in own[key]] for key in swept
    }
    alternatives = [own | {key: value} for key in swept for value in own[key]] or [own]
    for settings in alternatives:
        Recipe(**merge(base, settings))
    variant = VariantPlan(merge(base, alternatives[0]), fixed)
    return replace(variant, swept=swept[0], strengths=tuple(own[swept[0]])) if swept else variant


def _lists_strengths(key: str, value: Any) -> bool:
    """Say whether a value is a list, for a setting that takes a single number."""
    return isinstance(value, list | tuple) and len(value) > 0 and key not in _NOT_STRENGTHS


def _variants(file: PlanFile) -> dict[str, Table]:
    count = len(file.variants) + (prod(map(len, file.grid.values())) if file.grid else 0)
    if not 2 <= count <= MAX_VARIANTS:
        raise InputError(
            f"A study compares from 2 to {MAX_VARIANTS} variants, and this one has {count}. "
            "Give each as a [variants.NAME] table, or give a [grid]."
        )
    variants = dict(file.variants)
    for values in product(*file.grid.values()) if file.grid else ():
        point = dict(zip(file.grid, values, strict=True))
        variants[", ".join(f"{key}={value}" for key, value in point.items())] = point
    return variants
