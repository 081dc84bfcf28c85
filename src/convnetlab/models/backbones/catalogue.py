"""The backbones that the search tries by itself. A user can name any other."""

from typing import Literal, NamedTuple

Role = Literal["first", "objects", "texture", "large", "tunable", "cheap"]
"""When the search tries a backbone.

The `first` is its first guess. Then those for `objects` or for `texture` come next, as the first
guess suggests, and `large` ones last. A `tunable` one is fine-tuned, and a `cheap` one serves when
time is short.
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
    """It must allow commercial use."""


BACKBONES = (
    BackboneInfo(
        name="DINOv2-small",
        model="timm/vit_small_patch14_dinov2.lvd142m",
        role="first",
        sizes=(112, 140, 154, 196),
        multiply_adds=5.5e9,
        megabytes=88,
        licence="Apache-2.0",
    ),
    BackboneInfo(
        name="SigLIP",
        model="open_clip/ViT-B-16-SigLIP",
        role="objects",
        sizes=(128, 160, 224),
        multiply_adds=17.5e9,
        megabytes=813,
        licence="Apache-2.0",
    ),
    BackboneInfo(
        name="ConvNeXt-tiny",
        model="timm/convnext_tiny.fb_in22k",
        role="texture",
        sizes=(128, 160, 192),
        multiply_adds=4.5e9,
        megabytes=178,
        licence="Apache-2.0",
    ),
    BackboneInfo(
        name="DINOv2-base",
        model="timm/vit_base_patch14_dinov2.lvd142m",
        role="large",
        sizes=(112, 154, 224),
        multiply_adds=22e9,
        megabytes=346,
        licence="Apache-2.0",
    ),
    BackboneInfo(
        name="ResNet-18",
        model="timm/resnet18.a1_in1k",
        role="tunable",
        sizes=(96, 128),
        multiply_adds=1.8e9,
        megabytes=47,
        licence="Apache-2.0",
    ),
    BackboneInfo(
        name="MobileNetV3",
        model="timm/mobilenetv3_large_100.ra_in1k",
        role="cheap",
        sizes=(128,),
        multiply_adds=0.22e9,
        megabytes=22,
        licence="Apache-2.0",
    ),
)


def backbones(role: Role) -> list[BackboneInfo]:
    """List the backbones of a role, the cheapest first."""
    return sorted((b for b in BACKBONES if b.role == role), key=lambda b: b.multiply_adds)


def download_terms(model: str) -> str:
    """Give the size and licence of a model's weights in brackets, if the catalogue has them."""
    return "".join(f" ({b.megabytes} MB, {b.licence})" for b in BACKBONES if b.model == model)
