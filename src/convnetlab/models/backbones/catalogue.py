"""The backbones that the search tries by itself. A user can name any other."""

from typing import Literal, NamedTuple

Role = Literal["cheap", "strong", "texture"]
"""When the search tries a backbone.

`cheap` ones show whether pretraining helps at all, `strong` ones are the usual winners, and
`texture` ones get a turn if the classes differ in ways that the strong ones miss.
"""


class BackboneInfo(NamedTuple):
    """One row of the catalogue: a backbone's role, sizes, cost and licence."""

    name: str
    model: str
    """As a recipe names it."""
    role: Role
    sizes: tuple[int, ...]
    """The sides at which it is tried, from the smallest."""
    multiply_adds: float
    """For an image of 224 pixels a side."""
    megabytes: int
    licence: str


BACKBONES = (
    BackboneInfo(
        name="DINOv2-small",
        model="timm/vit_small_patch14_dinov2.lvd142m",
        role="strong",
        sizes=(112, 154, 196, 224),
        multiply_adds=5.5e9,
        megabytes=88,
        licence="Apache-2.0",
    ),
    BackboneInfo(
        name="MobileNetV3",
        model="timm/mobilenetv3_large_100.ra_in1k",
        role="cheap",
        sizes=(128, 224),
        multiply_adds=0.22e9,
        megabytes=22,
        licence="Apache-2.0",
    ),
    BackboneInfo(
        name="ResNet-18",
        model="timm/resnet18.a1_in1k",
        role="texture",
        sizes=(128, 224),
        multiply_adds=1.8e9,
        megabytes=47,
        licence="Apache-2.0",
    ),
)


def backbones(role: Role) -> list[BackboneInfo]:
    """List the backbones of a role, the cheapest first. The first strong one is the default."""
    return sorted((b for b in BACKBONES if b.role == role), key=lambda b: b.multiply_adds)


def download_terms(model: str) -> str:
    """Give the size and licence of a model's weights in brackets, if the catalogue has them."""
    return "".join(f" ({b.megabytes} MB, {b.licence})" for b in BACKBONES if b.model == model)
