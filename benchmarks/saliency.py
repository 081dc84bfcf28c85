"""Saliency maps of ResNet-18 at 224 px, in fp32, and how far they differ from the peers'."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import convnetlab as cnl
from benchmarks.measure import Row, Work, multiply_adds, race
from benchmarks.plain_nets import plain_resnet

Peer = Callable[[Tensor, Tensor], Tensor]


def rows(data: Path) -> Iterator[Row]:
    from captum import attr
    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    net = plain_resnet()
    images = (cnl.load_data(data / "flowers").test.images[::6][:64] / 255).contiguous()
    labels = net(images).argmax(1)

    def row(method: str, count: int, passes: int, target: str, peers: dict[str, Peer]) -> Row:
        def in_batches(peer: Peer) -> Tensor:
            batches = zip(images[:count].split(8), labels[:count].split(8), strict=True)
            return torch.cat([peer(x.clone().requires_grad_(), y) for x, y in batches]).detach()

        maps: dict[str, Tensor] = {}
        ours = partial(cnl.explain, net, images[:count], labels[:count], method=method)
        makers = {"convnetlab": ours} | {name: partial(in_batches, p) for name, p in peers.items()}
        runners = {name: lambda n=name: maps.update({n: makers[n]()}) for name in makers}
        work = Work(passes * multiply_adds(net, 224), in_bf16=False)
        result = race(f"saliency: `{method}`", target, count, runners, work)
        own = maps.pop("convnetlab").flatten(1)
        agreement = min(torch.cosine_similarity(own, m.flatten(1)).min() for m in maps.values())
        return result._replace(ours=f"{result.ours}; cosine with the peers' maps ≥ {agreement:.3f}")

    def captum_gradcam(x: Tensor, y: Tensor) -> Tensor:
        coarse = attr.LayerGradCam(net, net[1].layer4).attribute(x, y, relu_attributions=True)
        return attr.LayerAttribution.interpolate(coarse, (224, 224), "bilinear")

    def grad_cam(x: Tensor, y: Tensor) -> Tensor:
        with GradCAM(net, [net[1].layer4]) as cam:
            return torch.from_numpy(cam(x, [ClassifierOutputTarget(label) for label in y]))

    def gradient(x: Tensor, y: Tensor) -> Tensor:
        return attr.Saliency(net).attribute(x, y).amax(1)

    def smoothgrad(x: Tensor, y: Tensor) -> Tensor:
        tunnel = attr.NoiseTunnel(attr.Saliency(net))
        return tunnel.attribute(x, "smoothgrad", 32, 4, 0.15, target=y).amax(1)

    def integrated(x: Tensor, y: Tensor) -> Tensor:
        method = attr.IntegratedGradients(net)
        return method.attribute(x, target=y, n_steps=32, internal_batch_size=8).sum(1)

    def occlusion(x: Tensor, y: Tensor) -> Tensor:
        method = attr.Occlusion(net)
        return method.attribute(x, (3, 56, 56), (3, 28, 28), 0.5, y, perturbations_per_eval=4)[:, 0]

    yield row("gradient", 64, 2, "1.5×", {"Captum": gradient})
    yield row("gradcam", 64, 1, "2×", {"Captum": captum_gradcam, "grad-cam": grad_cam})
    yield row("smoothgrad", 2, 64, "2×", {"Captum": smoothgrad})
    yield row("integrated", 2, 64, "2×", {"Captum": integrated})
    yield row("occlusion", 2, 50, "2×", {"Captum": occlusion})
