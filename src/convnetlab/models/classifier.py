"""`Classifier`, the module from pixels to logits that every fitted model is, and `Ensemble`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convnetlab.data.decoding.resizing import centre_cropped
from convnetlab.data.image_format import ImageFormat
from convnetlab.data.seen import Seen
from convnetlab.data.transforms import fixed_crops
from convnetlab.models.predictor import Predictor
from convnetlab.tasks.base import Task
from convnetlab.tasks.calibration import Calibration
from convnetlab.utils.device import Hardware, at_least_fp32
from convnetlab.utils.errors import InputError
from convnetlab.utils.pixels import Size, as_float, channels_last, resize, size_of, with_channels
from convnetlab.utils.progress import ProgressCallback
from convnetlab.utils.terminal import show_bars


@dataclass(frozen=True)
class ViewConfig:
    """The views of an image that a net is shown. More than one is test-time augmentation."""

    size: Size
    """The size to which the image is stretched."""
    window: Size
    """The size of the central crop that the net sees."""
    corners: bool = False
    """Whether it sees the four corner crops too."""
    mirror: bool = False
    """Whether it sees the mirror image of each crop too."""

    def views(self, pixels: Tensor) -> list[Tensor]:
        pixels = resize(pixels, self.size)
        if self.corners and self.window == self.size:
            pixels = F.pad(pixels, (1, 1, 1, 1), mode="replicate")
        crops = fixed_crops(pixels, self.window)[: 5 if self.corners else 1]
        return crops + [crop.flip(3) for crop in crops if self.mirror]


class Classifier(nn.Module):
    """A map from pixels in [0, 1], (N, C, H, W) of any size, to calibrated logits (N, classes)."""

    temperature: Tensor
    offsets: Tensor
    """Added to the logits, in favour of rare classes."""

    def __init__(
        self,
        net: nn.Module,
        task: Task,
        image_format: ImageFormat,
        view_config: ViewConfig | None = None,
    ) -> None:
        super().__init__()
        self.net = net
        self.task = task
        self.format = image_format
        self.view_config = view_config or ViewConfig(image_format.size, image_format.size)
        self.seen: Seen | None = None
        """The images that were used to fit or choose the model, if they are known."""
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("offsets", torch.zeros(len(task.classes)))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    @property
    def device(self) -> torch.device:
        return self.temperature.device

    @property
    def input_size(self) -> Size:
        """The height and width at which image files are read."""
        return self.format.size

    @property
    def working_size(self) -> Size:
        """The largest image size that its net, or any member of its ensemble, resizes to."""
        parts = (part for part in self.modules() if isinstance(part, Classifier))
        return max((part.view_config.size for part in parts), key=prod)

    def forward(self, pixels: Tensor) -> Tensor:
        logits = [at_least_fp32(self.net(view)) for view in self.views(pixels)]
        return self.calibrated(self.task.average(logits) if len(logits) > 1 else logits[0])

    def views(self, pixels: Tensor) -> list[Tensor]:
        """Make the batches that `net` is given for these images."""
        if pixels.ndim != 4 or pixels.shape[1] not in {1, 3}:
            raise InputError(
                f"Give images as (N, C, H, W) with 1 or 3 channels, not {tuple(pixels.shape)}."
            )
        pixels = with_channels(as_float(pixels), self.format.channels)
        pixels = _match_aspect_ratio(pixels, self.format)
        return [channels_last(view) for view in self.view_config.views(pixels)]

    def calibrated(self, logits: Tensor) -> Tensor:
        """Apply the offsets and the temperature to the net's logits, on any device."""
        return (logits + self.offsets.to(logits.device)) / self.temperature.to(logits.device)

    def set_calibration(self, calibration: Calibration) -> None:
        self.temperature.fill_(calibration.temperature)
        self.offsets.copy_(calibration.offsets)

    def predictor(self, progress: ProgressCallback = None) -> Predictor:
        """Wrap the model in a `Predictor`, for running on many images."""
        shape = self.format.channels, *self.input_size
        hardware = Hardware.on(self.device)
        return Predictor(self, self.task, hardware, shape, self.working_size, progress)

    def probabilities(self, images: Tensor) -> Tensor:
        """Compute class probabilities, on the CPU, for any number of images: uint8 or in [0, 1]."""
        return self.predictor(show_bars).predict(images)


class Ensemble(nn.ModuleList):
    """Classifiers that answer together. It is a `Classifier`'s `net`.

    With `weights` it adds up their logits, and without, it takes the mean of their outputs.
    """

    def __init__(self, members: Iterable[nn.Module], weights: Sequence[float] = ()) -> None:
        super().__init__(members)
        self.weights = tuple(weights)

    def forward(self, pixels: Tensor) -> Tensor:
        logits = [member(pixels) for member in self]
        if self.weights:
            return torch.stack([w * z for w, z in zip(self.weights, logits, strict=True)]).sum(0)
        return cast(Classifier, self[0]).task.average(logits) if len(logits) > 1 else logits[0]


def _match_aspect_ratio(pixels: Tensor, image_format: ImageFormat) -> Tensor:
    """Crop or pad to the format's aspect ratio, as reading a file does."""
    if image_format.centre_crop and size_of(pixels) != image_format.size:
        return centre_cropped(pixels, image_format)
    if image_format.resize == "stretch":
        return pixels
    height, width = size_of(pixels)
    choose = min if image_format.resize == "crop" else max
    scale = choose(height / image_format.height, width / image_format.width)
    rows = round(scale * image_format.height) - height
    columns = round(scale * image_format.width) - width
    margins = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
    return F.pad(pixels, margins, value=image_format.background / 255)  # negative margins crop
