"""The one kind of model: pixels in, logits out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import log, prod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convnetlab import progress
from convnetlab.augment import fixed_crops
from convnetlab.data.imageformat import ImageFormat
from convnetlab.data.mapped import chosen_portions
from convnetlab.data.resizing import centre_cropped
from convnetlab.data.seen import Seen
from convnetlab.device import Hardware, at_least_fp32, repeatable
from convnetlab.errors import InputError
from convnetlab.freezing import copy_of, fast_copy
from convnetlab.pixels import Size, as_float, channels_last, resize, size_of, with_channels
from convnetlab.seeding import stream

_BATCHES_WORTH_A_COPY = 8


@dataclass(frozen=True)
class Framing:
    """What a net is shown of an image."""

    size: Size
    """The image is stretched to this size,"""
    window: Size
    """and the net sees a window of this size: the central one,"""
    corners: bool = False
    """the four in the corners too,"""
    mirror: bool = False
    """and the mirror image of each."""

    def views(self, pixels: Tensor) -> list[Tensor]:
        pixels = resize(pixels, self.size)
        if self.corners and self.window == self.size:
            pixels = F.pad(pixels, (1, 1, 1, 1), mode="replicate")
        crops = fixed_crops(pixels, self.window)[: 5 if self.corners else 1]
        return crops + [crop.flip(3) for crop in crops if self.mirror]


class Classifier(nn.Module):
    """Maps pixels in [0, 1], (N, C, H, W) and of any size, to calibrated logits (N, classes)."""

    temperature: Tensor
    offsets: Tensor
    """Added to the logits, in favour of rare classes."""

    def __init__(
        self,
        net: nn.Module,
        classes: Sequence[str],
        image_format: ImageFormat,
        framing: Framing | None = None,
    ) -> None:
        super().__init__()
        self.net = net
        self.classes = tuple(classes)
        self.format = image_format
        self.framing = framing or Framing(image_format.size, image_format.size)
        self.seen: Seen | None = None
        """The images that helped to make it, where they are known."""
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("offsets", torch.zeros(len(classes)))

    @property
    def input_size(self) -> Size:
        """The height and width at which image files are read."""
        return self.format.size

    @property
    def working_size(self) -> Size:
        """The largest at which any part of it works, which decides how many images fit a batch."""
        return max((m.framing.size for m in self.modules() if isinstance(m, Classifier)), key=prod)

    def forward(self, pixels: Tensor) -> Tensor:
        logits = [at_least_fp32(self.net(view)) for view in self.views(pixels)]
        return self.calibrated(log_mean_probability(logits))

    def calibrated(self, logits: Tensor) -> Tensor:
        return (logits + self.offsets) / self.temperature

    def views(self, pixels: Tensor) -> list[Tensor]:
        """The batches that `net` is given for these images."""
        if pixels.ndim != 4 or pixels.shape[1] not in {1, 3}:
            raise InputError(
                f"Give images as (N, C, H, W) with 1 or 3 channels, not {tuple(pixels.shape)}."
            )
        pixels = _in_proportion(with_channels(as_float(pixels), self.format.channels), self.format)
        return [channels_last(view) for view in self.framing.views(pixels)]

    def probabilities(self, images: Tensor) -> Tensor:
        """Class probabilities, on the CPU, for any number of images: uint8, or in [0, 1]."""
        return self.logits(images).softmax(1)

    def logits(self, images: Tensor, description: str = "Predicting") -> Tensor:
        """Like calling the model, but in batches and in the fastest precision at hand."""
        if not len(images):
            return torch.empty(0, len(self.classes))
        batch_size = Hardware.on(self.temperature.device).batch_size(self.working_size)
        model = self.fast(self) if len(images) >= _BATCHES_WORTH_A_COPY * batch_size else self
        return self.settled(self.sweep(model, images, description), images)

    def settled(self, logits: Tensor, images: Tensor) -> Tensor:
        """Close calls are run again in fp32, so that a label does not hang on the precision."""
        if Hardware.on(self.temperature.device).bf16:
            first, second = logits.topk(2).values.T
            close = (first - second < 0.05 + 0.015 * (first - logits.amin(1))).nonzero()[:, 0]
            if len(close):
                parts = (self.sweep(self, p, exact=True) for p in chosen_portions(images, close))
                logits[close] = torch.cat(list(parts))
        return logits

    @torch.no_grad()
    @repeatable()
    def fast(self, part: nn.Module) -> nn.Module:
        """This model, or a part of it that takes pixels, as a frozen copy for many images."""
        hardware = Hardware.on(self.temperature.device)
        shape = 1, self.format.channels, *self.input_size
        example = torch.rand(shape, generator=stream(0, "example")).to(hardware.device)
        with evaluating(part):
            fast = fast_copy(part, example, part(example), hardware)
        return copy_of(part, frozen=True) if fast is None else fast

    @torch.no_grad()
    @repeatable()
    def sweep(
        self,
        compute: Callable[[Tensor], Tensor],
        images: Tensor,
        description: str = "",
        *,
        exact: bool = False,
    ) -> Tensor:
        """Gather `compute` over batches of the images, with this model in evaluation mode."""
        device = self.temperature.device
        hardware = Hardware(device, bf16=False) if exact else Hardware.on(device)
        results = []
        with (
            evaluating(self),
            hardware.autocast(),
            progress.bar(description, len(images)) as advance,
        ):
            for batch in images.split(hardware.batch_size(self.working_size)):
                results.append(compute(as_float(batch.to(device)).float()).float())
                advance(len(batch))
        return torch.cat(results).cpu()


class Committee(nn.ModuleList):
    """Classifiers that answer with the mean of their probabilities."""

    def forward(self, pixels: Tensor) -> Tensor:
        return log_mean_probability([member(pixels) for member in self])


def log_mean_probability(logits: Sequence[Tensor]) -> Tensor:
    """Logits whose softmax is the mean of the given logits' softmaxes."""
    if len(logits) == 1:
        return logits[0]
    return torch.stack(list(logits)).log_softmax(2).logsumexp(0) - log(len(logits))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while. Each layer then gets its own mode back."""
    in_training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in in_training:
            module.training = True


def _in_proportion(pixels: Tensor, image_format: ImageFormat) -> Tensor:
    """Crop or pad to the format's proportions, as reading a file does."""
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
