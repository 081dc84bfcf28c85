"""Whole commands, from the start of the process to its end."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.measure import Row, peak_teraflops, process

_REFERENCE_PEAK = 1.09  # TFLOP/s in bf16 of the machine for which the targets in seconds are set


def quick_rows(data: Path) -> Iterator[Row]:
    elapsed = min(process("-m", "convnetlab", "--help")[0] for _ in range(5))
    yield Row("`--help`", f"{elapsed:.2f} s", "", "", "0.3 s")
    yield _against_the_clock("`fit digits`", ["digits"], accuracy=0.98, limit=20)
    yield _against_the_clock("`fit svhn/`", [data / "svhn"], accuracy=0.955, limit=60)


def cifar_rows(data: Path) -> Iterator[Row]:
    arguments = [data / "cifar-10-batches-bin", "--model", "fastnet"]
    yield _against_the_clock("`fit` CIFAR-10 with `fastnet`", arguments, accuracy=0.9, limit=130)


def photo_rows(data: Path) -> Iterator[Row]:
    target = "a third of the errors, 3×"
    yield _against_fastai(data / "flowers", "MobileNetV3", "mobilenetv3_large_100.ra_in1k", target)


def fine_tuning_rows(data: Path) -> Iterator[Row]:
    model = "vit_small_patch14_dinov2.lvd142m"
    yield _against_fastai(data / "flowers", "DINOv2-small", model, "as accurate, 10×")


def _against_fastai(folder: Path, title: str, model: str, target: str) -> Row:
    ours, accuracy = _fit(folder)
    theirs, result = process(Path(__file__).with_name("fastai_peer.py"), folder, model)
    peer = f"fastai `fine_tune(4)`, {title}: {result['accuracy']:.1%} in {theirs:.0f} s"
    task, ratio = f"`fit {folder.name}/`", f"{theirs / ours:.1f}×"
    return Row(task, f"{accuracy:.1%} in {ours:.0f} s", peer, ratio, target)


def _fit(*arguments: object) -> tuple[float, float]:
    elapsed, result = process("-m", "convnetlab", "fit", *arguments, "--device", "cpu", "--json")
    return elapsed, result["accuracy"]


def _against_the_clock(task: str, arguments: list[object], accuracy: float, limit: float) -> Row:
    before = peak_teraflops(torch.bfloat16)
    elapsed, reached = _fit(*arguments)
    peak = (before + peak_teraflops(torch.bfloat16)) / 2
    target = f"{accuracy:.1%} in {limit * _REFERENCE_PEAK / peak:.0f} s at a peak of {peak:.2f}"
    return Row(task, f"{reached:.1%} in {elapsed:.0f} s", "", "", target)
