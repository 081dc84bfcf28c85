"""A study's plan: a base recipe and named changes to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt

from convnetlab.attacks.norm_balls import read_eps
from convnetlab.training.recipe import Recipe, merge, read_recipe
from convnetlab.utils.errors import InputError, unknown
from convnetlab.utils.files import StrPath
from convnetlab.utils.settings import Settings, Table, validate
from convnetlab.utils.toml_files import built_in_names, read_toml

ENSEMBLE = "ensemble"
MAX_VARIANTS = 1000

_PACKAGE = "convnetlab.studies.plans"


class PlanFile(Settings):
    question: str = ""
    seeds: PositiveInt = 5
    baseline: str = ""
    """By default, the first variant."""
    ensemble: bool = False
    """Also score the mean of all the variants' probabilities."""
    attack: tuple[Annotated[float, BeforeValidator(read_eps)], ...] = ()
    """Also score each run under PGD at these L∞ budgets."""
    recipe: str = ""
    """A built-in recipe or a recipe file, over which `base` is laid."""
    base: Table = Field(default_factory=dict)
    variants: dict[str, Table] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    name: str
    question: str
    seeds: int
    baseline: str
    ensemble: bool
    budgets: tuple[float, ...]
    variants: dict[str, Recipe]

    def seed(self, variant: str, repeat: int) -> int:
        """Variants share seeds, unless they are an ensemble's members, which must differ."""
        return (
            repeat * MAX_VARIANTS + list(self.variants).index(variant) if self.ensemble else repeat
        )


def built_in_studies() -> dict[str, str]:
    """Each one's name and its question."""
    return {
        name: read_toml(name, "study", _PACKAGE)["question"] for name in built_in_names(_PACKAGE)
    }


def read_plan(
    source: StrPath | Mapping[str, Any] | Plan, changes: Mapping[str, Any], seeds: int | None
) -> Plan:
    """Validate every variant, with `changes` laid over the base, before any of them runs."""
    if isinstance(source, Plan):
        return source
    if isinstance(source, Mapping):
        name, content = "study", dict(source)
    else:
        name, content = Path(source).stem, read_toml(source, "study", _PACKAGE)
    file = validate(PlanFile, content | ({} if seeds is None else {"seeds": seeds}))
    base = merge(read_recipe(file.recipe) if file.recipe else {}, file.base)
    if changes.get("model", base.get("model")) != base.get("model"):
        base.pop(
            "lr", None
        )  # a rate that suits one net can wreck another, above all a pretrained one
    base, tables, variants = merge(base, changes), _variants(file), {}
    if idle := [key for key in changes if all(key in table for table in tables.values())]:
        raise InputError(
            f"Every variant sets its own '{idle[0]}', so changing it would do nothing."
        )
    for variant, settings in tables.items():
        try:
            variants[variant] = Recipe(**merge(base, settings))
        except InputError as error:
            raise InputError(f"In the variant '{variant}': {error}") from None
    baseline = file.baseline or next(iter(variants))
    if baseline not in variants:
        raise unknown("baseline", baseline, variants)
    if file.ensemble and ENSEMBLE in variants:
        raise InputError(f"With ensemble = true, no variant may be named '{ENSEMBLE}'.")
    return Plan(
        name,
        file.question,
        file.seeds,
        baseline,
        file.ensemble,
        tuple(sorted(file.attack)),
        variants,
    )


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
