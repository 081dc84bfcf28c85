"""From a recipe to a Classifier."""

from typing import Any

import torch
from torch import nn

from convnetlab.classifier import Classifier, Committee, Framing, evaluating
from convnetlab.conditions import Conditions
from convnetlab.data.imageformat import ImageFormat, Side
from convnetlab.data.imageset import ImageSet, Splits
from convnetlab.errors import InputError
from convnetlab.nets.backbone import Timm
from convnetlab.nets.base import Shape, adapt
from convnetlab.nets.cost import check_batch, check_lengths, equal_mlp, refusing_too_many_weights
from convnetlab.nets.custom import Custom, UsersModel, UsersNet
from convnetlab.nets.filters import freeze_first_layer
from convnetlab.nets.normalisation import preprocessing
from convnetlab.nets.sources import EarlierRun, RunFeatures, Source, Transferred
from convnetlab.recipe import Recipe
from convnetlab.seeding import global_stream
from convnetlab.settings import Settings

_PIXELS_TO_ADAPT_ON = 2**20


class Blueprint(Settings):
    """All that it takes to build a model again, short of its weights."""

    classes: tuple[str, ...]
    image_format: ImageFormat
    size: tuple[Side, Side]
    """The size at which the net works."""
    recipe: dict[str, Any] | None = None
    members: tuple["Blueprint", ...] = ()
    """An ensemble has these instead of a recipe."""
    source: "Blueprint | None" = None
    """The earlier run whose features this model uses. Its own folder is never needed again."""

    @classmethod
    def draw(cls, recipe: Recipe, data: Splits, source: "Blueprint | None" = None) -> "Blueprint":
        natural = source.size if source else recipe.net.natural_size(data.format.size)
        return cls(
            classes=data.classes,
            image_format=data.format,
            size=(side, side) if (side := recipe.sample.size) else natural,
            recipe=recipe.settings(),
            source=source,
        )

    def needs_users_module(self) -> bool:
        own = self.recipe is not None and self.recipe.get("model") == "custom"
        return own or any(member.needs_users_module() for member in self.members)

    def initialise(
        self, images: ImageSet, conditions: Conditions, source: Classifier | None = None
    ) -> Classifier:
        """A model that is ready to be trained on these images."""
        recipe, seed = Recipe.restore(self.recipe or {}), conditions.seed
        check_lengths(recipe.settings(), self.size)
        with global_stream(seed, "initialisation"), refusing_too_many_weights():
            model = self._build(recipe, conditions.module, source, fresh=True)
        if recipe.training and not isinstance(recipe.net, Custom):
            batch = min(len(images), recipe.training.schedule.batch_size)
            check_batch(model.net, self._shape(model.framing), batch, conditions.hardware)
        if recipe.net.is_trained:
            return model  # its constants are those that it was trained with
        count = max(16, _PIXELS_TO_ADAPT_ON // (self.size[0] * self.size[1]))
        pixels = model.views(images.sample(count, seed, "adaptation").images)[0]
        adapt(model.net, pixels)
        if recipe.design.filters:
            freeze_first_layer(
                model.net, recipe.design.filters, shared=recipe.design.shared_filters
            )
        if isinstance(recipe.net, Custom):
            _check_output(model, pixels[:2])
        return model

    def rebuild(self, module: UsersModel | None) -> Classifier:
        """A model whose weights are still to be loaded."""
        if self.members:
            members = Committee(member.rebuild(module) for member in self.members)
            return Classifier(members, self.classes, self.image_format)
        source = self.source.rebuild(module) if self.source else None
        with global_stream(0, "initialisation"), refusing_too_many_weights():
            return self._build(Recipe.restore(self.recipe or {}), module, source, fresh=False)

    def around(self, model: Classifier) -> Classifier:
        """That model's net, framed as this blueprint says and not yet calibrated."""
        framing = self._framing(Recipe.restore(self.recipe or {}))
        framed = Classifier(model.net, self.classes, self.image_format, framing)
        framed.seen = model.seen
        return framed.to(model.temperature.device).eval()

    def _shape(self, framing: Framing) -> Shape:
        return Shape(self.image_format.channels, *framing.window)

    def _build(
        self, recipe: Recipe, module: UsersModel | None, source: Classifier | None, *, fresh: bool
    ) -> Classifier:
        framing = self._framing(recipe)
        shape = self._shape(framing)
        net: nn.Module
        if isinstance(recipe.net, Custom):
            net = UsersNet(module)
        elif isinstance(recipe.net, EarlierRun):
            if source is None:
                raise InputError("The record of this run lacks its source.")
            features = RunFeatures(source, recipe.net.feature_blocks)
            net = Transferred(features, shape, len(self.classes), recipe.net.head)
        elif isinstance(recipe.net, Timm):
            net = recipe.net.build(shape, len(self.classes), load_weights=fresh)
        else:
            net = recipe.net.build(shape, len(self.classes))
        if isinstance(net, Transferred) and isinstance(recipe.net, Source):
            net.freeze_all_but(recipe.net.finetune_layers)
        if recipe.design.equal_mlp:
            net = equal_mlp(net, shape, recipe.settings().get("activation", "relu"))
        if not isinstance(net, UsersNet):
            net.to(memory_format=torch.channels_last)
        whole = nn.Sequential(preprocessing(recipe.design.preprocess, shape.channels), net)
        return Classifier(whole, self.classes, self.image_format, framing)

    def _framing(self, recipe: Recipe) -> Framing:
        setting = recipe.settings().get
        crop, tta = setting("crop"), recipe.design.tta
        if crop and crop > min(self.size):
            raise InputError(f"crop={crop} is larger than the images, {min(self.size)} pixels.")
        return Framing(
            self.size,
            window=(crop, crop) if crop else self.size,
            corners=tta and any(map(setting, ("crop", "translate", "fivefold"))),
            mirror=tta and bool(setting("flip")),
        )


def _check_output(model: Classifier, pixels: torch.Tensor) -> None:
    try:
        with torch.no_grad(), evaluating(model):
            output = model.net(pixels)
    except RuntimeError as error:
        raise InputError(
            f"Your module fails on pixels of {tuple(pixels.shape)}: {error}"
        ) from error
    wanted, found = (len(pixels), len(model.classes)), tuple(getattr(output, "shape", ()))
    if found != wanted:
        raise InputError(f"Your module must return logits of shape {wanted}, not {found}.")
