"""Regularisers: small objects that change the batch, the loss or the weights."""

from convnetlab.training.regularisers.adversarial import Adversarial
from convnetlab.training.regularisers.base import Regulariser
from convnetlab.training.regularisers.colour import Contrast, Cutout, InputNoise, Tint
from convnetlab.training.regularisers.geometry import (
    Crop,
    Fivefold,
    Flip,
    ResizedCrop,
    Rotate,
    Translate,
)
from convnetlab.training.regularisers.network import Dropout, Penalty, WeightNoise
from convnetlab.training.regularisers.targets import CutMix, LabelSmoothing, Mixup

# In the order of their action. Those that work on bytes come first.
REGULARISERS: tuple[type[Regulariser], ...] = (
    Fivefold,
    Translate,
    Crop,
    Flip,
    ResizedCrop,
    Rotate,
    Contrast,
    Tint,
    InputNoise,
    Cutout,
    Adversarial,
    Mixup,
    CutMix,
    LabelSmoothing,
    Dropout,
    WeightNoise,
    Penalty,
)
