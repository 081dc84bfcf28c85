"""What every kind of fit returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from convnetlab.data.image_set import ImageSet
from convnetlab.models.backbones.base import find_transfer_net
from convnetlab.models.classifier import Classifier
from convnetlab.models.nets.base import Shape
from convnetlab.models.nets.cost import layer_costs
from convnetlab.tasks.predictions import Predictions
from convnetlab.training.context import RunContext
from convnetlab.training.history import History
from convnetlab.training.probes.features import logits_with_cache
from convnetlab.training.spec import ModelSpec

_MOST_MAPS_CACHED = 5000  # images, at half a megabyte each


class FoldModel(NamedTuple):
    """A model from the course of a fit, with the ids of the images that it had not learned from."""

    model: Classifier
    held_out_ids: Tensor


@dataclass(frozen=True)
class FitResult:
    """A calibrated model and its held-out predictions."""

    model: Classifier
    spec: ModelSpec
    held_out: Predictions
    """For training and validation images, each from a model that had not learned from it."""
    history: History
    class_counts: Tensor
    """How many images of each class it learned from."""
    passes: int
    """The work that it took, counted in predictions of one image."""
    seconds: float = 0
    notes: tuple[str, ...] = ()
    feature_view: str = ""
    """For a head on frozen features: which of them it reads."""
    last_layer_loss: float = 1
    """For a `patches` head: the loss of the last layer alone, as a multiple of its own."""
    fold_models: tuple[FoldModel, ...] = ()
    """For a trained net: those that gave `held_out`, which can be asked again with other views."""
    members: tuple["FitResult", ...] = ()

    def predict(self, images: ImageSet, context: RunContext) -> Predictions:
        """Run the model on images. Frozen features come from the cache, or go into it."""
        probes = [part.model for part in self.members or (self,) if part.feature_view]
        if len(images) > _MOST_MAPS_CACHED:
            probes = [one for one in probes if not find_transfer_net(one).features.keeps_maps]
        logits = logits_with_cache(self.model, probes, images, context)
        return images.predicted(self.model.task.activate(logits))

    def measure_cost(self, test: ImageSet) -> dict[str, Any]:
        """Count the model's size and work, and time a batch of the test images."""
        model, predictor = self.model, self.model.predictor()
        seconds = predictor.seconds_per_image(test.images)
        layers = layer_costs(model.net, Shape(model.format.channels, *model.view_config.window))
        return {
            "hardware": str(predictor.hardware),
            "training_images": int(self.class_counts.sum()),
            "passes": self.passes + len(test),
            "training_seconds": self.seconds,
            "predictions_per_second": 1 / seconds,
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "neurons": sum(layer.neurons for layer in layers),
            "multiply_adds": sum(layer.multiply_adds for layer in layers),
            "layers": [layer._asdict() for layer in layers],
        }
