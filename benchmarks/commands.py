"""Whole commands, from the start of the process to its end."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.measure import Row, peak_teraflops, process

MOBILENET = "MobileNetV3", "mobilenetv3_large_100.ra_in1k"
DINO = "DINOv2-small", "vit_small_patch14_dinov2.lvd142m"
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
    yield against_fastai("`fit flowers/`", data / "flowers", MOBILENET, "a third of the errors, 3×")


def fine_tuning_rows(data: Path) -> Iterator[Row]:
    yield against_fastai("`fit flowers/`", data / "flowers", DINO, "as accurate, 10×")


def against_fastai(task: str, folder: Path, model: tuple[str, str], target: str) -> Row:
    ours, accuracy = _fit(folder)
    theirs, result = process(Path(__file__).with_name("fastai_peer.py"), folder, model[1])
    peer = f"fastai `fine_tune(4)`, {model[0]}: {result['accuracy']:.1%} in {theirs:.0f} s"
    return Row(task, f"{accuracy:.1%} in {ours:.0f} s", peer, f"{theirs / ours:.1f}×", target)


def _fit(*arguments: object) -> tuple[float, float]:
    elapsed, result = process("-m", "convnetlab", "fit", *arguments, "--device", "cpu", "--json")
    return elapsed, result["accuracy"]


def _against_the_clock(task: str, arguments: list[object], accuracy: float, limit: float) -> Row:
    before = peak_teraflops(torch.bfloat16)
    elapsed, reached = _fit(*arguments)
    peak = (before + peak_teraflops(torch.bfloat16)) / 2
    target = f"{accuracy:.1%} in {limit * _REFERENCE_PEAK / peak:.0f} s at a peak of {peak:.2f}"
    return Row(task, f"{reached:.1%} in {elapsed:.0f} s", "", "", target)
