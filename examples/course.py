"""What the notebooks share: cutting data down, and showing tables and pictures."""

from collections.abc import Iterable, Mapping

import matplotlib.pyplot as plt
import torch
from IPython.display import Markdown, display

import convnetlab as cnl


def cut_down(data: cnl.Splits, images: int, classes: slice = slice(20)) -> cnl.Splits:
    """Keep these classes, with at most so many training images and fewer of the other splits."""
    kept = torch.arange(len(data.classes))[classes]

    def part(whole: cnl.ImageSet, count: int) -> cnl.ImageSet:
        rows = torch.isin(whole.labels, kept).nonzero()[:, 0]
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        some = whole.take(rows[order[:count]])
        labels = torch.searchsorted(kept, some.labels)
        return cnl.ImageSet(some.images, labels, data.classes[classes], some.names)

    train, val = part(data.train, images), part(data.val, max(images // 10, 50))
    test = part(data.test, images * 2 // 7)
    print(
        f"{data.name}: {len(kept)} classes; {len(train):,} training, {len(val):,} validation "
        f"and {len(test):,} test images"
    )
    return cnl.Splits(train, val, test, data.format, data.name)


def table(rows: Iterable[Mapping[str, object]]) -> None:
    """Show dicts with the same keys as the rows of a table."""
    rows = list(rows)
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    display(Markdown("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)))


def training_score(run: cnl.Run) -> str:
    """Write a run's last accuracy on a sample of its own training images."""
    return f"{run.history[-1]['train_accuracy']:.1%}"


def score(run: cnl.Run) -> str:
    """Write a run's test accuracy with its 95% interval."""
    low, high = run.metrics["interval"]
    return f"{run.metrics['accuracy']:.1%} ({low:.1%} to {high:.1%})"


def show(images: Iterable[torch.Tensor], titles: Iterable[str]) -> None:
    """Draw images (C, H, W), of bytes or of values in [0, 1], in a row."""
    images = list(images)
    _, frames = plt.subplots(1, len(images), figsize=(len(images), 1.3), squeeze=False)
    for frame, image, title in zip(frames[0], images, titles, strict=True):
        frame.imshow(image.expand(3, -1, -1).permute(1, 2, 0), interpolation="nearest")
        frame.set_title(title[:12], fontsize=8)
        frame.axis("off")
    plt.show()
