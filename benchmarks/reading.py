"""From a folder of JPEGs to bytes at 224 px."""

from collections.abc import Iterator
from pathlib import Path

from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import convnetlab as cnl
from benchmarks.measure import Row, race


def rows(data: Path) -> Iterator[Row]:
    folder = data / "flowers" / "train"
    transform = transforms.Compose([transforms.Resize((224, 224)), transforms.PILToTensor()])
    files = datasets.ImageFolder(folder, transform)
    runners = {
        "convnetlab": lambda: cnl.load_data(folder, image_size=224),
        "torchvision, two workers": lambda: list(DataLoader(files, 64, num_workers=2)),
    }
    yield race("reading JPEGs to 224 px", "2×", len(files), runners)
