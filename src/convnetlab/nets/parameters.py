"""Telling a net's parameters apart."""

from torch import nn


def trainable(net: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


def trainable_weights(net: nn.Module) -> list[nn.Parameter]:
    """Filters and matrices: not biases, normalisation layers or frozen layers."""
    layers = (layer for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    weights = {layer.weight for layer in layers}
    return [parameter for parameter in trainable(net) if parameter in weights]


def first_convolution(net: nn.Module) -> nn.Conv2d | None:
    return next((layer for layer in net.modules() if isinstance(layer, nn.Conv2d)), None)


def set_training_mode(net: nn.Module) -> None:
    """Like `net.train()`, except that a frozen normalisation layer's statistics stay frozen too."""
    for layer in net.train().modules():
        if getattr(layer, "track_running_stats", False) and layer.affine and not trainable(layer):
            layer.eval()
