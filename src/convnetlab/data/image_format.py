"""The settings by which image files are decoded."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from convnetlab.utils.pixels import Size
from convnetlab.utils.settings import Settings

Resize = Literal["stretch", "crop", "pad"]
MAX_SIDE = 4096

Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]


class CentreCrop(Settings):
    """A published model's preprocessing: resize to a larger size, then crop the centre."""

    fraction: float = Field(gt=0)
    """The share of each side that is kept. Above 1, black is added."""
    interpolation: Literal["bilinear", "bicubic"]


class ImageFormat(Settings):
    """The settings for decoding files. A model stores them, to read new images the same way."""

    height: Side
    width: Side
    channels: Literal[1, 3] = 3
    resize: Resize = "stretch"
    background: int = Field(default=255, ge=0, le=255)
    """The grey level that shows through transparency and fills padding."""
    value_range: tuple[float, float] | None = None
    """The values of black and white in images of more than 8 bits."""
    centre_crop: CentreCrop | None = None
    whole_files: bool = False
    """Whether no band, page or low bit may be dropped. The first release's models dropped them."""

    def __eq__(self, other: object) -> bool:
        """Compare all but `whole_files`, which changes nothing for files that are read whole."""
        return isinstance(other, ImageFormat) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return tuple(value for name, value in self if name != "whole_files")

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.value_range and not self.value_range[0] < self.value_range[1]:
            raise ValueError("black must be below white")
        return self

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def side(self) -> float:
        """The side of a square of the same area."""
        return (self.height * self.width) ** 0.5

    def placement(self, size: Size) -> tuple[Size, tuple[int, int]]:
        """Return the size that `centre_crop` resizes an image to, and the crop's top and left.

        It rounds as timm does. Negative offsets mean padding.
        """
        fraction = self.centre_crop.fraction if self.centre_crop else 1
        height, width = int(self.height / fraction), int(self.width / fraction)
        if self.resize != "stretch":
            height, width = (int(max(height, width) * side / min(size)) for side in size)
        spare = height - self.height, width - self.width
        top, left = (round(pixels / 2) if pixels > 0 else -(-pixels // 2) for pixels in spare)
        return (height, width), (top, left)
