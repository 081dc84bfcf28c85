"""Nets as one would write them in plain PyTorch. The classic ones take 32-pixel colour images."""

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import Normalize

RESNET = "resnet18.a1_in1k"


def plain_resnet() -> nn.Sequential:
    net = timm.create_model(RESNET, pretrained=True)
    normalise = Normalize(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
    return nn.Sequential(normalise, net).eval().requires_grad_(False)


def _gaussian(window: int) -> Tensor:
    line = torch.signal.windows.gaussian(window, std=window / 4)
    return (line.outer(line) / line.sum() ** 2)[None, None]


def _l4_pool(maps: Tensor, window: int, stride: int) -> Tensor:
    weights = _gaussian(window).expand(maps.shape[1], -1, -1, -1)
    return (F.conv2d(maps**4, weights, stride=stride, groups=maps.shape[1]) + 1e-12) ** 0.25


def _subtract_local_mean(maps: Tensor, window: int) -> Tensor:
    mean, weights = maps.mean(1, keepdim=True), _gaussian(window)
    inside = F.conv2d(torch.ones_like(mean[:1]), weights, padding="same")
    return maps - F.conv2d(mean, weights, padding="same") / inside


class MultiStage(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 5), nn.Conv2d(16, 512, 7)
        self.dense = nn.Sequential(nn.Linear(8448, 20), nn.Tanh(), nn.Linear(20, 10))

    def forward(self, pixels: Tensor) -> Tensor:
        early = _subtract_local_mean(_l4_pool(self.first(pixels).tanh(), 2, 2), 5)
        late = _subtract_local_mean(_l4_pool(self.second(early).tanh(), 2, 2), 7)
        return self.dense(torch.cat([late.flatten(1), _l4_pool(early, 5, 3).flatten(1)], 1))


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def mlp() -> nn.Module:
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(3072, 512), nn.ReLU()),
        *(nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)),
    )


PLAIN_NETS = {"lenet": lenet, "mlp": mlp, "multistage": MultiStage}
