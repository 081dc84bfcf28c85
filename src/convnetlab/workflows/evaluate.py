"""`evaluate`: a model's figures on labelled images that are new to it."""

import logging

from torch import Tensor

from convnetlab.data.decoding.decode import IMAGE_SUFFIXES
from convnetlab.data.image_set import ImageSet, Splits
from convnetlab.data.loading import load_for_scoring
from convnetlab.data.readers.sources import Columns, DataSource
from convnetlab.data.seen import Seen
from convnetlab.models.classifier import Classifier
from convnetlab.tasks.base import Metrics
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import as_path
from convnetlab.utils.pixels import size_of
from convnetlab.utils.progress import ProgressCallback
from convnetlab.utils.terminal import show_bars
from convnetlab.workflows.load import Model, as_classifier
from convnetlab.workflows.predict import read_images

logger = logging.getLogger(__name__)


def evaluate(
    model: Model,
    data: DataSource | Splits,
    *,
    columns: Columns = None,
    group_by: str | None = None,
    device: str = "auto",
    progress: ProgressCallback = show_bars,
) -> Metrics:
    """Score a model on the data's test split or, if it has none, on the images new to the model."""
    classifier = as_classifier(model, device)
    images, leaks = _images_to_score(classifier, data, columns, group_by, progress)
    return images.predicted(classifier.predictor(progress).predict(images.images)).metrics(leaks)


def _images_to_score(
    model: Classifier,
    data: DataSource | Splits,
    columns: Columns,
    group_by: str | None,
    progress: ProgressCallback,
) -> tuple[ImageSet, Tensor]:
    """Load the data's test split, or else its images that are new to the model. Mark the leaks."""
    if isinstance(data, Splits | ImageSet):
        if group_by is not None:
            raise InputError("This data is loaded already. Give group_by to load_data.")
        _check_same_format(model, data)
        given, is_test_split = data.test if isinstance(data, Splits) else data, True
        labels = model.task.encode(given.task.spell(given.labels))
        images = ImageSet(given.images, labels, model.classes, given.names, type(model.task))
        images.with_ids(**given.id_columns())
    else:
        images, is_test_split = load_for_scoring(
            data, model.task, model.format, columns, group_by, progress
        )
    seen = model.seen or Seen()
    leaks = seen.recognises(images, model.format.channels)
    # If no image is new, those that the model has not learned from are still the fairer test.
    left_out = seen.holds(images, model.format.channels) if leaks.all() else leaks
    if not is_test_split and left_out.any() and not left_out.all():
        logger.info(
            f"Leaving out {int(left_out.sum()):,} images that helped to make the model, "
            "or that share a picture or a group with those."
        )
        images, leaks = images.take(~left_out), leaks[~left_out]
    if group_by is None and not (columns or {}).get("group"):
        images.with_ids(group_ids=seen.groups_of(images))
    return images, leaks


def images_to_attack(
    model: Classifier, place: str, columns: Columns, group_by: str | None
) -> ImageSet:
    """Load the images that `evaluate` would, or one file with the model's answer as its label."""
    path = as_path(place)
    if path.suffix.lower() not in IMAGE_SUFFIXES or path.is_dir():
        return _images_to_score(model, place, columns, group_by, show_bars)[0]
    _, image = read_images(model, [path])
    answer = model.task.decide(model.probabilities(image))
    return ImageSet(image, answer, model.classes, (path.name,), type(model.task))


def _check_same_format(model: Classifier, data: Splits | ImageSet) -> None:
    """Raise if loaded images were read at another size or scale than the model's own.

    Its training images could not be recognised among them.
    """
    if isinstance(data, Splits):
        alike = data.format == model.format.model_copy(update={"channels": data.format.channels})
    else:
        alike = size_of(data.images) == model.input_size
    if not alike and model.seen is not None:
        raise InputError(
            "These images were loaded at another size or scale than the model's own. Give their "
            "folder, file or arrays instead, and they are read as the model reads them."
        )
