"""How image files become pixels."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from convnetlab.settings import Settings

Resize = Literal["stretch", "crop", "pad"]
MAX_SIDE = 4096

Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]


class ImageFormat(Settings):
    """How files become pixels. A model keeps it, to read new images as it read its own."""

    height: Side
    width: Side
    channels: Literal[1, 3] = 3
    resize: Resize = "stretch"
    background: int = Field(default=255, ge=0, le=255)
    """The grey level that shows through transparency and fills padding."""
    value_range: tuple[float, float] | None = None
    """The values of black and white in images of more than 8 bits."""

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
        """That of a square of the same area."""
        return (self.height * self.width) ** 0.5
