"""Clocks, and the rows of the table."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import nn

from convnetlab.models.nets.base import Shape
from convnetlab.models.nets.cost import layer_costs
from convnetlab.utils.device import Hardware


class Row(NamedTuple):
    task: str
    ours: str
    peers: str
    speed_up: str
    target: str


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class Work(NamedTuple):
    """The arithmetic that one image needs."""

    multiply_adds: float
    in_bf16: bool = True
    """If the hardware has it."""


def race(
    task: str,
    target: str,
    images: int,
    runners: dict[str, Callable[[], object]],
    work: Work | None = None,
) -> Row:
    """Each runner handles `images` images. They take turns, so that noise falls on all alike."""
    rounds = [{name: seconds(run) for name, run in runners.items()} for _ in range(4)][1:]
    rates = {name: images / median(times[name] for times in rounds) for name in runners}
    rate = rates.pop("convnetlab")
    ours = f"{_rate(rate)} images/s" + (f", {share_of_peak(work, rate)}" if work else "")
    peers = "; ".join(f"{name} {_rate(rate)}" for name, rate in rates.items())
    return Row(task, ours, peers, f"{rate / max(rates.values()):.1f}×", target)


def share_of_peak(work: Work, images_a_second: float) -> str:
    peak = peak_teraflops(best_precision() if work.in_bf16 else torch.float32)
    return f"{2 * work.multiply_adds * images_a_second / peak / 1e12:.0%} of peak"


def multiply_adds(net: nn.Module, side: int) -> int:
    return sum(layer.multiply_adds for layer in layer_costs(net, Shape(3, side, side)))


def training_multiply_adds(net: nn.Module, side: int) -> int:
    """Three passes over each layer, less those that frozen layers and the pixels do not need."""
    costs = layer_costs(net, Shape(3, side, side))
    first = next(n for n, c in enumerate(costs) if net.get_submodule(c.name).weight.requires_grad)
    passes = [1] * first + [2] + [3] * (len(costs) - first - 1)
    return sum(count * cost.multiply_adds for count, cost in zip(passes, costs, strict=True))


def best_precision() -> torch.dtype:
    return torch.bfloat16 if Hardware.choose("cpu").bf16 else torch.float32


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 20 else f"{rate:.2g}"


class Finished(NamedTuple):
    seconds: float
    gigabytes: float
    """The peak of the resident memory that no file backs."""
    result: Any
    """The JSON on the last line of output."""

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.gigabytes:.1f} GB"


def process(*arguments: object, cache: Path | None = None) -> Finished:
    """A whole Python process in a folder of its own, by default with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        environment, peak = os.environ | {"CONVNETLAB_CACHE": str(cache or folder)}, 0
        output, errors = Path(folder, "output"), Path(folder, "errors")
        started, line = time.perf_counter(), [sys.executable, *map(str, arguments)]
        with output.open("w") as stdout, errors.open("w") as stderr:
            child = psutil.Popen(line, cwd=folder, env=environment, stdout=stdout, stderr=stderr)
        while child.poll() is None:
            with suppress(psutil.Error):
                held = child.memory_info()
                peak = max(peak, held.rss - held.shared)
            time.sleep(0.02)
        elapsed = time.perf_counter() - started
        if child.returncode:
            sys.exit(errors.read_text())
        last = output.read_text().strip().rpartition("\n")[2]
    return Finished(elapsed, peak / 1e9, json.loads(last) if last.startswith("{") else None)


def command(*arguments: object, cache: Path | None = None) -> Finished:
    return process("-m", "convnetlab", *arguments, cache=cache)


def peak_teraflops(dtype: torch.dtype) -> float:
    """The best rate on a large 3×3 convolution."""
    maps, filters = (
        torch.randn(shape).to(dtype, memory_format=torch.channels_last)
        for shape in ((64, 256, 16, 16), (256, 256, 3, 3))
    )
    best = min(seconds(lambda: F.conv2d(maps, filters, padding=1)) for _ in range(30))
    return 2 * maps.numel() * filters[0].numel() / best / 1e12
