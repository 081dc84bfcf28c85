"""A recipe: everything about a training run but its data and its seed.

Outside, a recipe is one flat table of settings. Inside, each part (the net, the optimiser, each
regulariser) is a validated value that owns its own settings.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any, TypeVar

import tomli_w
from pydantic import BeforeValidator, Field, NonNegativeInt
from pydantic_core import CoreSchema, core_schema

from convnetlab.data.image_format import MAX_SIDE
from convnetlab.data.image_set import ImageSet
from convnetlab.data.splitting import stratified_subset
from convnetlab.models.backbones.base import Backbone
from convnetlab.models.backbones.earlier_run import RunBackbone
from convnetlab.models.backbones.timm import TimmBackbone
from convnetlab.models.nets.base import Architecture
from convnetlab.models.nets.normalisation import Preprocess
from convnetlab.models.registry import BACKBONE_SOURCES, NETS, architecture_named
from convnetlab.training.optimisers import OPTIMISERS, Optimiser
from convnetlab.training.optimisers.schedule import Schedule
from convnetlab.training.regularisers import REGULARISERS
from convnetlab.training.regularisers.base import Regulariser
from convnetlab.utils.errors import InputError, some, unknown
from convnetlab.utils.files import StrPath, as_path
from convnetlab.utils.settings import Part, Settings, Share, Table, validate
from convnetlab.utils.toml_files import read_toml

AnyRegulariser = TypeVar("AnyRegulariser", bound=Regulariser)


class DataSettings(Settings):
    """Which images the model learns from, and at what size."""

    size: Annotated[int, Field(ge=0, le=MAX_SIDE)] = 0
    """The side of the square that the net works on. Zero leaves it to the net."""
    keep_proportions: bool = False
    """Instead of that square, work on a rectangle of its area, shaped like the images."""
    train_fraction: Annotated[float, Field(gt=0, le=1)] = 1
    per_class: NonNegativeInt = 0
    use_val: bool = False
    """Learn from the validation images too, once they have been used to validate."""
    folds: Annotated[int, Field(ge=0, le=20)] = 0
    """Cross-validate with so many folds, instead of relying on the validation images."""
    balance: Share = 0
    """How far to weigh all classes alike, whatever their sizes."""

    def subset(self, images: ImageSet, seed: int) -> ImageSet:
        """Select the images that `train_fraction` or `per_class` keeps."""
        return stratified_subset(
            images, seed, fraction=self.train_fraction, per_class=self.per_class
        )


class NetOptions(Settings):
    """The settings that apply to any net."""

    preprocess: Preprocess = "standardise"
    filters: Annotated[
        str | list[Any], BeforeValidator(lambda value: getattr(value, "tolist", lambda: value)())
    ] = ""
    shared_filters: bool = True
    equal_mlp: bool = False
    tta: bool = False


# A setting that has no effect unless another is switched on.
_DEPENDS_ON = {
    "crop_padding": "crop",
    "translate_fill": "translate",
    "noisy_copies": "input_noise",
    "input_noise_kind": "input_noise",
    "weight_noise_mode": "weight_noise",
    "shared_filters": "filters",
    "keep_proportions": "size",
    **{f"adversarial_{key}": "adversarial" for key in ("norm", "steps", "share")},
}


@dataclass(frozen=True)
class TrainingSettings:
    """The parts of a recipe that the training loop needs."""

    optimiser: Optimiser
    schedule: Schedule
    regularisers: tuple[Regulariser, ...]
    """Only the active ones."""

    @property
    def copies(self) -> int:
        """How many examples each training image becomes."""
        return prod(regulariser.copies for regulariser in self.regularisers)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Recipe(Mapping[str, Any]):
    """The settings of a model and its training: its defaults, overridden by those given.

    >>> Recipe(model="lenet", dropout=0.5).change(epochs=5)["dropout"]
    0.5
    """

    model: str
    net: Architecture
    data: DataSettings
    options: NetOptions
    training: TrainingSettings | None
    """None for a head on frozen features, which is fitted without the loop."""
    _table: Table

    def __init__(self, **settings: Any) -> None:
        settings["model"] = _model_name(settings.get("model", "fastnet"))
        self._parse(merge(_default_settings(settings), settings))
        self._check_dependencies(settings)

    @classmethod
    def restore(cls, table: Mapping[str, Any]) -> "Recipe":
        """Build a recipe from exactly this table, without the model's current defaults."""
        recipe = cls.__new__(cls)
        recipe._parse(dict(table))
        return recipe

    def change(self, **settings: Any) -> "Recipe":
        """Return a copy with these settings changed."""
        if settings.get("model", self.model) != self.model or self.training is None:
            return Recipe(**merge(self.distinctive_settings(), settings))
        recipe = Recipe.restore(merge(self._table, settings))
        recipe._check_dependencies(settings)
        return recipe

    def settings(self) -> Table:
        """Return every setting that applies, defaults included."""
        return dict(self._table)

    def distinctive_settings(self) -> Table:
        """Return the model, and the settings that differ from its defaults."""
        kind = {key: self[key] for key in ("model", "finetune", "pretrained") if key in self._table}
        defaults = Recipe(**kind)._table
        changed = {key: value for key, value in self._table.items() if defaults.get(key) != value}
        return (
            {"model": self.model}
            | {k: v for k, v in kind.items() if k != "finetune" or v}
            | changed
        )

    def regulariser(self, kind: type[AnyRegulariser]) -> AnyRegulariser:
        """Return its regulariser of this kind, which is inactive if the recipe does not use it."""
        active = self.training.regularisers if self.training else ()
        return next((one for one in active if isinstance(one, kind)), None) or kind()

    def toml(self) -> str:
        return tomli_w.dumps(self._table)

    def __getitem__(self, name: str) -> Any:
        return self._table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def __hash__(self) -> int:
        return hash(self.toml())

    def __repr__(self) -> str:
        shown = (f"{key}={value!r}" for key, value in self.distinctive_settings().items())
        return f"Recipe({', '.join(shown)})"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        """Let a record hold a recipe, and store it as its flat table."""
        return core_schema.no_info_plain_validator_function(
            lambda value: value if isinstance(value, cls) else cls.restore(value),
            serialization=core_schema.plain_serializer_function_ser_schema(cls.settings),
        )

    def _parse(self, table: Table) -> None:
        model = str(table.get("model"))
        net, data = _part(architecture_named(model), table), _part(DataSettings, table)
        parts: list[Settings] = [net, data]
        full: Table = {"model": model}
        options, training = NetOptions(preprocess="none"), None
        if not isinstance(net, Backbone) or net.finetune or not net.is_trained:
            full["optimiser"] = name = str(table.get("optimiser"))
            if name not in OPTIMISERS:
                raise unknown("optimiser", name, OPTIMISERS)
            options, schedule = _part(NetOptions, table), _part(Schedule, table)
            optimiser = _part(OPTIMISERS[name], table)
            regularisers = [_part(kind, table) for kind in REGULARISERS]
            training = TrainingSettings(
                optimiser, schedule, tuple(r for r in regularisers if r.active)
            )
            parts += [options, optimiser, schedule, *regularisers]
        for part in parts:
            full |= part.model_dump(mode="json")
        if unused := table.keys() - full.keys():
            raise _inapplicable_error(min(unused), full)
        fields = {"net": net, "data": data, "options": options, "training": training}
        vars(self).update(fields, model=model, _table=full)
        self._check_conflicts()

    def _check_conflicts(self) -> None:
        get, head = self._table.get, self._table.get("head", "softmax")
        pretrained = self.net.is_trained
        conflicts = {
            "fixed_norm cancels l1, l2 and weight_decay. Set optimiser=sgd or fixed_norm=false": (
                get("fixed_norm") and (get("l1") or get("l2") or get("weight_decay"))
            ),
            "scales needs a net that takes any size, as fastnet does, and no crop or equal_mlp": (
                set(get("scales", [1])) != {1}
                and (not self.net.any_size or get("crop") or get("equal_mlp"))
            ),
            "tta needs a model that is trained with flip, translate, crop or fivefold": (
                get("tta") and not any(map(get, ("flip", "translate", "crop", "fivefold")))
            ),
            "preprocess, filters and equal_mlp cannot change a pretrained net": (
                pretrained and self.options != NetOptions(preprocess="none", tta=self.options.tta)
            ),
            "filters and equal_mlp exclude each other": get("filters") and get("equal_mlp"),
            "train_fraction and per_class exclude each other": (
                self.data.train_fraction < 1 and self.data.per_class
            ),
            "use_val excludes train_fraction, per_class and patience": (
                get("use_val")
                and (get("train_fraction") != 1 or get("per_class") or get("patience"))
            ),
            "folds must be 2 or more, and needs use_val=true": (
                get("folds") and not (get("use_val") and get("folds") != 1)
            ),
            "weights, finetune, head and head_penalty need pretrained=true": (
                not pretrained
                and (head != "softmax" or any(map(get, ("weights", "finetune", "head_penalty"))))
            ),
            "fine-tuning starts from head=softmax or head=patches": (
                get("finetune") and head not in {"softmax", "patches"}
            ),
            "finetune_layers needs finetune=true": get("finetune_layers") and not get("finetune"),
            "neighbours is for head=knn, and head_penalty for softmax, svm and rbf": (
                (get("head_penalty") and head in {"knn", "patches"})
                or (get("neighbours") and head != "knn")
            ),
        }
        for problem, found in conflicts.items():
            if found:
                raise InputError(f"The settings conflict: {problem}.")

    def _check_dependencies(self, given: Mapping[str, Any]) -> None:
        """Raise if a setting is given that has no effect without another.

        The other may be given as zero: a study may sweep a strength down to nothing.
        """
        for key, needed in _DEPENDS_ON.items():
            if key in given and needed not in given and not self[needed]:
                raise InputError(f"The setting '{key}' does nothing without '{needed}'. Set both.")


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Table:
    """Override `base` with `changes`, dropping settings of a replaced net, optimiser or length."""
    replaced: set[str] = set()
    if changes.get("epochs") or changes.get("steps"):
        replaced |= {"epochs", "steps"}
    if changes.keys() & {"train_fraction", "per_class"}:
        replaced |= {"train_fraction", "per_class"}
    if changes.get("crop") or changes.get("equal_mlp"):
        replaced.add("scales")
    if "optimiser" in base and changes.get("optimiser", base["optimiser"]) != base["optimiser"]:
        replaced |= _setting_names(OPTIMISERS.values())
    if base.get("model", "auto") not in {"auto", changes.get("model", base.get("model"))}:
        replaced |= _setting_names([*NETS.values(), *BACKBONE_SOURCES])
    return {key: value for key, value in base.items() if key not in replaced} | dict(changes)


def read_recipe(source: StrPath) -> Table:
    """Read the settings in a TOML file, or in the built-in recipe of that name."""
    return read_toml(source, "recipe", "convnetlab.training.recipes")


def _model_name(model: object) -> str:
    """Add the run prefix to a run's folder, so that the name means the same wherever it is read."""
    name = str(model)
    is_run = name not in NETS and (as_path(name) / "run.json").is_file()
    return RunBackbone.prefix + name if is_run else name


def _default_settings(given: Mapping[str, Any]) -> Table:
    model = str(given["model"])
    kind = architecture_named(model)
    if not issubclass(kind, Backbone):
        return read_recipe(model) if model != "custom" else _FROM_SCRATCH | {"preprocess": "none"}
    net = _part(kind, given)
    if not net.is_trained:
        return dict(_FROM_SCRATCH)
    asks_for_loop = given.keys() & {*loop_settings(), "finetune_layers"}
    if net.finetune or (asks_for_loop and "finetune" not in given):
        is_transformer = any(
            word in model.lower() for word in ("vit", "deit", "swin", "eva", "beit")
        )
        own = _FINETUNING_A_RUN if kind is RunBackbone else _FINETUNING_A_CONVNET
        if is_transformer and kind is not RunBackbone:
            own = {}
        return read_recipe("finetune") | own | {"model": model}
    return {}


_FINETUNING_A_CONVNET: Table = {"lr": 2e-4, "epochs": 5}
_FINETUNING_A_RUN: Table = {
    "lr": 1e-3,
    "epochs": 15,
    "batch_size": 32,
    "resized_crop": 0,
    "translate": 2,
}
_FROM_SCRATCH = {"optimiser": "adamw", "epochs": 20}


def _part(kind: type[Part], table: Mapping[str, Any]) -> Part:
    return validate(kind, {key: table[key] for key in kind.model_fields if key in table})


def _setting_names(kinds: Iterable[type[Settings]]) -> set[str]:
    return {name for kind in kinds for name in kind.model_fields} - {"model"}


def loop_settings() -> set[str]:
    return {"optimiser"} | _setting_names(
        [NetOptions, Schedule, *REGULARISERS, *OPTIMISERS.values()]
    )


def _inapplicable_error(key: str, applicable: Table) -> InputError:
    """Make the error for a setting that is unknown, or does not apply to this recipe."""
    families: dict[str, Mapping[str, type[Settings]]] = {
        "optimiser": OPTIMISERS,
        "model": {**NETS, f"{TimmBackbone.prefix}NAME": TimmBackbone},
    }
    for family, kinds in families.items():
        owners = [name for name, kind in kinds.items() if key in kind.model_fields]
        if owners and family in applicable:
            return InputError(
                f"The setting '{key}' does not apply to the {family} {applicable[family]}, "
                f"but to {some(owners)}."
            )
    if key in loop_settings():
        return InputError(f"The setting '{key}' needs finetune=true: frozen features do not train.")
    if key in {"seed", "device", "out"}:
        return InputError(f"'{key}' is not part of a recipe. Give it as --{key}.")
    return unknown("setting", key, sorted({*applicable, *loop_settings()}))
