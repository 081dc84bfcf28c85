"""Clocks, and the rows of the table."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F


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


def race(task: str, target: str, images: int, runners: dict[str, Callable[[], object]]) -> Row:
    """Each runner handles `images` images. They take turns, so that noise falls on all alike."""
    rounds = [{name: seconds(run) for name, run in runners.items()} for _ in range(4)][1:]
    rates = {name: images / median(times[name] for times in rounds) for name in runners}
    ours = rates.pop("convnetlab")
    peers = "; ".join(f"{name} {_rate(rate)}" for name, rate in rates.items())
    return Row(task, f"{_rate(ours)} images/s", peers, f"{ours / max(rates.values()):.1f}×", target)


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 20 else f"{rate:.2g}"


def process(*arguments: object) -> tuple[float, Any]:
    """The seconds that a whole Python process takes, and the JSON on its last line of output."""
    with tempfile.TemporaryDirectory() as folder:
        started, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
        cold = os.environ | {"CONVNETLAB_CACHE": folder}
        output = subprocess.run(command, cwd=folder, env=cold, capture_output=True, text=True)
        elapsed = time.perf_counter() - started
    if output.returncode:
        sys.exit(output.stderr)
    last = output.stdout.strip().rpartition("\n")[2]
    return elapsed, json.loads(last) if last.startswith("{") else None


def peak_teraflops(dtype: torch.dtype) -> float:
    """The best rate on a large 3×3 convolution."""
    maps, filters = (
        torch.randn(shape).to(dtype, memory_format=torch.channels_last)
        for shape in ((64, 256, 16, 16), (256, 256, 3, 3))
    )
    best = min(seconds(lambda: F.conv2d(maps, filters, padding=1)) for _ in range(30))
    return 2 * maps.numel() * filters[0].numel() / best / 1e12
