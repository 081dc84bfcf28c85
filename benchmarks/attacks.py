"""How fast and how strong the attacks are, at 8/255."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import convnetlab as cnl
from benchmarks.measure import Row, Work, multiply_adds, race
from benchmarks.plain_nets import plain_resnet
from convnetlab.utils.cache import cache_folder

Attacker = Callable[[nn.Module, Tensor, Tensor], Tensor]

_EPS, _STEPS, _IMAGES = 8 / 255, 10, 500
_NETS = {
    "plain": {"recipe": cnl.Recipe(epochs=2, flip=True, translate=1, scales=[0.78, 0.78, 0.78, 1])},
    "robust": {"recipe": "robust", "flip": True},
}


def speed_rows(data: Path) -> Iterator[Row]:
    net = plain_resnet()
    images = (cnl.load_data(data / "flowers").test.images[::12][:32] / 255).contiguous()
    labels, fooled = net(images).argmax(1), dict[str, Tensor]()
    attackers = {"convnetlab": partial(_ours, steps=_STEPS, early_stop=False), **_PGD_PEERS}
    runners = {
        name: lambda n=name: fooled.update({n: attackers[n](net, images, labels)})
        for name in attackers
    }
    work = Work(2 * _STEPS * multiply_adds(net, 224))
    row = race("PGD, all 10 steps, ResNet-18 at 224 px", "3×", len(images), runners, work)
    left = "/".join(f"{_accuracy(net, result, labels):.0%}" for result in fooled.values())
    yield row._replace(task=f"{row.task} (accuracy left: {left})")


def strength_rows(data: Path) -> Iterator[Row]:
    """The two nets are trained once, and kept in the cache folder."""
    splits = cnl.load_data(data / "cifar-10-batches-bin")
    sample = splits.test.sample(_IMAGES, 0, "benchmark")
    images, labels = (sample.images / 255).contiguous(), sample.labels
    contests = {
        "PGD, 10 steps": (partial(_ours, steps=_STEPS), _PGD_PEERS, "no weaker"),
        "`auto`": (
            partial(_ours, method="auto"),
            {"pyautoattack": _autoattack},
            "5×, within 0.5 points",
        ),
    }
    for kind, settings in _NETS.items():
        folder = cache_folder() / "benchmarks" / kind
        if not folder.exists():
            cnl.fit(splits, out=folder, **settings)
        net = cnl.load(folder).requires_grad_(False)
        for contest, (ours, peers, target) in contests.items():
            seconds, cells = [], []
            for name, attacker in {"": ours, **peers}.items():
                started, result = time.perf_counter(), attacker(net, images, labels)
                seconds.append(time.perf_counter() - started)
                cells.append(
                    f"{name} {_accuracy(net, result, labels):.1%} left in {seconds[-1]:.1f} s"
                )
            task = f"{contest}, {kind} CIFAR-10 net ({_accuracy(net, images, labels):.1%} clean)"
            ratio = f"{min(seconds[1:]) / seconds[0]:.1f}×"
            yield Row(task, cells[0].strip(), "; ".join(cells[1:]), ratio, target)


def _accuracy(net: nn.Module, images: Tensor, labels: Tensor) -> float:
    return (net(images.detach()).argmax(1) == labels).double().mean().item()


def _ours(net: nn.Module, images: Tensor, labels: Tensor, **options: object) -> Tensor:
    return cnl.attack(net, images, labels, eps=_EPS, **options).images


def _foolbox(net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    import foolbox

    attack = foolbox.attacks.LinfPGD(
        rel_stepsize=0.25, steps=_STEPS
    )  # its default step is too short
    model = foolbox.PyTorchModel(net, bounds=(0, 1), device="cpu")
    return torch.cat([attack(model, x, y, epsilons=_EPS)[1] for x, y in _batches(images, labels)])


def _torchattacks(net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    import torchattacks

    attack = torchattacks.PGD(net, _EPS, _EPS / 4, _STEPS)
    return torch.cat([attack(x, y) for x, y in _batches(images, labels)])


def _autoattack(net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    from pyautoattack import AutoAttack

    suite = AutoAttack(net, norm="Linf", eps=_EPS, seed=0, version="standard", device="cpu")
    return suite.run_standard_evaluation(images, labels, batch_size=250)[0]


def _batches(images: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    size = 8 if images.shape[-1] > 64 else 125
    return zip(images.split(size), labels.split(size), strict=True)


_PGD_PEERS: dict[str, Attacker] = {"torchattacks": _torchattacks, "Foolbox": _foolbox}
