"""CIFAR-10 from scratch: the time that training takes, and test means over three seeds."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from statistics import mean
from unittest import mock

import torch

import convnetlab as cnl
from benchmarks.commands import REFERENCE_PEAK, fit, scored
from benchmarks.measure import (
    Row,
    Work,
    best_precision,
    peak_teraflops,
    share_of_peak,
    training_multiply_adds,
)

FOLDER, SEEDS = "cifar-10-batches-bin", range(3)


def to_90_rows(data: Path) -> Iterator[Row]:
    yield _on_the_cpu(data, "cifar10-90", accuracy=0.90, limit=57)


def to_94_rows(data: Path) -> Iterator[Row]:
    yield _on_the_cpu(data, "cifar10-94", accuracy=0.94, limit=216)


def gpu_rows(data: Path) -> Iterator[Row]:
    """Both sides first train once unmeasured, as airbench's own figures assume."""
    splits, recipe = cnl.load_data(data / FOLDER), "cifar10-94"
    theirs = _airbench(splits)
    ours = [_outcome(_fit(splits, recipe, seed, "cuda")) for seed in (0, *SEEDS)][1:]
    ratio = mean(seconds for _, seconds in theirs) / mean(seconds for _, seconds in ours)
    yield Row(f"`{recipe}`", _means(ours), f"airbench {_means(theirs)}", f"{ratio:.1f}×", "2×")
    whole = fit(data / FOLDER, "--recipe", recipe, device="cuda")
    yield Row(f"`{recipe}`, whole process", scored(whole), "", "", "")


def _on_the_cpu(data: Path, recipe: str, accuracy: float, limit: float) -> Row:
    splits, runs, peaks = cnl.load_data(data / FOLDER), [], []
    for seed in SEEDS:
        runs.append(_fit(splits, recipe, seed, "cpu"))
        peaks.append(peak_teraflops(best_precision()))
    outcomes, peak, settings = list(map(_outcome, runs)), mean(peaks), runs[0].recipe
    sides = (round(32 * scale) for scale in settings["scales"])
    work = Work(mean(training_multiply_adds(runs[0].model.net, side) for side in sides))
    rate = settings["steps"] * settings["batch_size"] / mean(seconds for _, seconds in outcomes)
    target = f"{accuracy:.0%} in {limit * REFERENCE_PEAK / peak:.0f} s at a peak of {peak:.2f}"
    ours = f"{_means(outcomes)}, {share_of_peak(work, rate)}"
    return Row(f"`{recipe}`", ours, "", "", target)


def _fit(splits: cnl.Splits, recipe: str, seed: int, device: str) -> cnl.Run:
    with cnl.quiet():
        return cnl.fit(splits, recipe, seed=seed, device=device)


def _outcome(run: cnl.Run) -> tuple[float, float]:
    return run.metrics["accuracy"], run.record.cost["training_seconds"]


def _means(outcomes: list[tuple[float, float]]) -> str:
    accuracies, seconds = zip(*outcomes, strict=True)
    each = ", ".join(f"{100 * accuracy:.2f}" for accuracy in accuracies)
    return f"{mean(accuracies):.2%} ({each}) in {mean(seconds):.3g} s"


def _airbench(splits: cnl.Splits) -> list[tuple[float, float]]:
    import airbench

    outcomes = []
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("cifar10").mkdir()  # where it looks before it downloads
        for name, images in {"train": splits.pool, "test": splits.test}.items():
            stored = {"images": images.images.movedim(1, 3).clone(), "labels": images.labels}
            torch.save(stored | {"classes": splits.classes}, f"cifar10/{name}.pt")
        usual = {"batch_size": 1024, "aug": {"flip": True, "translate": 2}, "altflip": True}
        train, test = (
            airbench.CifarLoader("cifar10", **usual),
            airbench.CifarLoader("cifar10", False),
        )
        for seed in (0, *SEEDS):
            torch.manual_seed(seed)
            started = time.perf_counter()
            with mock.patch("airbench.utils.CifarLoader"):  # it would read the test set again
                net = airbench.train94(train, verbose=False)  # which ends by waiting for the GPU
            seconds = time.perf_counter() - started
            outcomes.append((airbench.evaluate(net, test, tta_level=2), seconds))
    return outcomes[1:]
