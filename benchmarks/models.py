"""Training the classic nets, and predicting with a published one."""

import io
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import datasets, transforms

import convnetlab as cnl
from benchmarks.measure import Row, Work, multiply_adds, race, training_multiply_adds
from benchmarks.plain_nets import PLAIN_NETS, RESNET, plain_resnet
from convnetlab.training.context import RunContext
from convnetlab.training.fit_model import fit_model
from convnetlab.utils.device import Hardware

_BATCH = 64


def training_rows(data: Path) -> Iterator[Row]:
    splits, hardware = cnl.load_data(data / "svhn"), Hardware.choose("cpu")
    # Validation is no part of the peer's time, so all but a token is taken out of ours.
    splits = cnl.Splits(splits.train, splits.val.take(torch.arange(2)), splits.test, splits.format)
    for name, make in PLAIN_NETS.items():
        steps = 100 if name == "multistage" else 300
        recipe = cnl.Recipe(
            model=name, preprocess="standardise", translate=2, batch_size=_BATCH, steps=steps
        )
        runners = {
            "convnetlab": partial(fit_model, recipe, splits, RunContext(0, hardware)),
            "plain PyTorch": partial(_train_plainly, make, data / "svhn", steps, workers=0),
            "with a loader worker": partial(_train_plainly, make, data / "svhn", steps, workers=1),
        }
        work = Work(training_multiply_adds(make(), 32))
        yield race(f"training `{name}`", "3×", steps * _BATCH, runners, work)


def prediction_rows(data: Path) -> Iterator[Row]:
    import onnxruntime

    images = cnl.load_data(data / "flowers").test.images[:256]
    ours, plain = cnl.load(f"timm/{RESNET}"), plain_resnet()
    batches, graph = (images / 255).contiguous().split(32), io.BytesIO()
    torch.onnx.export(plain, batches[:1], graph, input_names=["pixels"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph.getvalue(), options)
    runners = {
        "convnetlab": lambda: ours.probabilities(images),
        "onnxruntime": lambda: [session.run(None, {"pixels": batch.numpy()}) for batch in batches],
        "plain PyTorch": torch.no_grad()(lambda: [plain(batch) for batch in batches]),
    }
    yield race(
        "predicting, ResNet-18 at 224 px",
        "2×",
        len(images),
        runners,
        Work(multiply_adds(plain, 224)),
    )


@cache
def _svhn(folder: Path) -> Dataset:
    class Unchecked(datasets.SVHN):
        def _check_integrity(self) -> bool:  # so that a part of SVHN will do
            return True

    transform = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=2, padding_mode="reflect"),
            transforms.ToTensor(),
            transforms.Normalize([0.45] * 3, [0.22] * 3),
        ]
    )
    return Unchecked(folder, transform=transform)


def _train_plainly(make: Callable[[], nn.Module], folder: Path, steps: int, workers: int) -> None:
    net, images = make(), _svhn(folder)
    optimiser = torch.optim.AdamW(net.parameters())
    order = RandomSampler(images, num_samples=steps * _BATCH)
    for pixels, labels in DataLoader(images, _BATCH, sampler=order, num_workers=workers):
        optimiser.zero_grad()
        F.cross_entropy(net(pixels), labels).backward()
        optimiser.step()
