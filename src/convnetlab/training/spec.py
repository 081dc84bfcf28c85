"""`ModelSpec`, which builds a Classifier from a recipe."""

import torch
from torch import nn

from convnetlab.data.image_format import MAX_SIDE, ImageFormat, Side
from convnetlab.data.image_set import ImageSet, Splits
from convnetlab.models.backbones.base import Backbone
from convnetlab.models.classifier import Classifier, Ensemble, ViewConfig
from convnetlab.models.modules import evaluating
from convnetlab.models.nets.base import Shape, adapt
from convnetlab.models.nets.cost import (
    check_batch,
    check_lengths,
    equal_mlp,
    refusing_too_many_weights,
)
from convnetlab.models.nets.custom import Custom, CustomModel, CustomNet
from convnetlab.models.nets.filters import freeze_first_layer
from convnetlab.models.nets.normalisation import preprocessing
from convnetlab.tasks import TASKS
from convnetlab.tasks.base import Task
from convnetlab.tasks.single_label import SingleLabel
from convnetlab.training.recipe import Recipe
from convnetlab.training.regularisers.geometry import Crop, Fivefold, Flip, Translate
from convnetlab.utils.device import Hardware
from convnetlab.utils.errors import InputError, unknown
from convnetlab.utils.pixels import Size
from convnetlab.utils.seeding import global_stream
from convnetlab.utils.settings import Settings

_PIXELS_TO_ADAPT_ON = 2**20


class ModelSpec(Settings):
    """Everything needed to rebuild a model, except its weights."""

    task: str = SingleLabel.name
    classes: tuple[str, ...]
    image_format: ImageFormat
    size: tuple[Side, Side]
    """The size at which the net works."""
    recipe: Recipe | None = None
    members: tuple["ModelSpec", ...] = ()
    """An ensemble has these instead of a recipe."""
    member_weights: tuple[float, ...] = ()
    """Of the members' logits. Without them, the members' outputs are averaged."""
    source: "ModelSpec | None" = None
    """The earlier run whose features this model uses. Its own folder is never needed again."""

    @classmethod
    def for_data(
        cls, recipe: Recipe, data: Splits, source: "ModelSpec | None" = None
    ) -> "ModelSpec":
        """Describe the model that a recipe gives on this data."""
        natural = source.size if source else recipe.net.natural_size(data.format.size)
        return cls(
            task=data.task.name,
            classes=data.classes,
            image_format=data.format,
            size=_input_size(recipe, data.format) if recipe.data.size else natural,
            recipe=recipe,
            source=source,
        )

    def build_task(self) -> Task:
        if self.task not in TASKS:
            raise unknown("task", self.task, TASKS)
        return TASKS[self.task](self.classes)

    def needs_custom_module(self) -> bool:
        """Say whether rebuilding the model takes the user's own module."""
        own = self.recipe is not None and isinstance(self.recipe.net, Custom)
        return own or any(member.needs_custom_module() for member in self.members)

    def initialise(
        self,
        images: ImageSet,
        seed: int,
        hardware: Hardware,
        module: CustomModel | None = None,
        source: Classifier | None = None,
    ) -> Classifier:
        """Build a model that is ready to be trained on these images."""
        recipe = self.recipe
        assert recipe
        check_lengths(recipe, self.size)
        with global_stream(seed, "initialisation"), refusing_too_many_weights():
            model = self._build(recipe, module, source, load_weights=True)
        if recipe.training and not isinstance(recipe.net, Custom):
            batch = min(len(images), recipe.training.schedule.batch_size)
            check_batch(model.net, self._shape(model.view_config), batch, hardware)
        if recipe.net.is_trained:
            return model  # its constants are those that it was trained with
        count = max(16, _PIXELS_TO_ADAPT_ON // (self.size[0] * self.size[1]))
        pixels = model.views(images.sample(count, seed, "adaptation").images)[0]
        adapt(model.net, pixels)
        if recipe.options.filters:
            freeze_first_layer(
                model.net, recipe.options.filters, shared=recipe.options.shared_filters
            )
        if isinstance(recipe.net, Custom):
            _check_output(model, pixels[:2])
        return model

    def rebuild(self, module: CustomModel | None) -> Classifier:
        """Build a model whose stored weights are still to be loaded."""
        if self.recipe is None:
            members = Ensemble((one.rebuild(module) for one in self.members), self.member_weights)
            return Classifier(members, self.build_task(), self.image_format)
        source = self.source.rebuild(module) if self.source else None
        with global_stream(0, "initialisation"), refusing_too_many_weights():
            return self._build(self.recipe, module, source, load_weights=False)

    def wrap(self, model: Classifier) -> Classifier:
        """Put a model's net into a new, uncalibrated classifier with the views of this spec."""
        assert self.recipe
        wrapped = Classifier(
            model.net, model.task, self.image_format, self._view_config(self.recipe)
        )
        wrapped.seen = model.seen
        return wrapped.to(model.device).eval()

    def _shape(self, view_config: ViewConfig) -> Shape:
        return Shape(self.image_format.channels, *view_config.window)

    def _build(
        self,
        recipe: Recipe,
        module: CustomModel | None,
        source: Classifier | None,
        *,
        load_weights: bool,
    ) -> Classifier:
        view_config = self._view_config(recipe)
        shape = self._shape(view_config)
        net: nn.Module
        if isinstance(recipe.net, Custom):
            net = CustomNet(module)
        elif isinstance(recipe.net, Backbone):
            net = recipe.net.build(shape, len(self.classes), source, load_weights=load_weights)
        else:
            net = recipe.net.build(shape, len(self.classes))
        if recipe.options.equal_mlp:
            net = equal_mlp(net, shape, getattr(recipe.net, "activation", "relu"))
        if not isinstance(net, CustomNet):
            net.to(memory_format=torch.channels_last)
        whole = nn.Sequential(preprocessing(recipe.options.preprocess, shape.channels), net)
        return Classifier(whole, self.build_task(), self.image_format, view_config)

    def _view_config(self, recipe: Recipe) -> ViewConfig:
        crop, tta = recipe.regulariser(Crop).crop, recipe.options.tta
        if crop > min(self.size):
            raise InputError(f"crop={crop} is larger than the images, {min(self.size)} pixels.")
        is_shifted = any(recipe.regulariser(kind).active for kind in (Crop, Translate, Fivefold))
        return ViewConfig(
            self.size,
            window=(crop, crop) if crop else self.size,
            corners=tta and is_shifted,
            mirror=tta and recipe.regulariser(Flip).flip,
        )


def _input_size(recipe: Recipe, image_format: ImageFormat) -> Size:
    """Make a square of the recipe's size or, with `keep_proportions`, a rectangle of that area."""
    side, step = recipe.data.size, recipe.net.size_step
    if not recipe.data.keep_proportions:
        return side, side
    height, width = (
        min(MAX_SIDE // step, max(2, round(length * side / image_format.side / step))) * step
        for length in image_format.size
    )
    return height, width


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
