"""Scoring a test set in a new process, as every command does, beside scikit-learn."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.measure import Row

_PROGRAM = """
import time, torch
labels, answers = torch.randint(10, (2, 10_000))
started = time.perf_counter()
{}
print(time.perf_counter() - started)
"""
_OURS = """
from convnetlab.tasks.metrics import classification_metrics
classification_metrics(answers, labels, tuple("0123456789"), torch.arange(10_000))
"""
_PEER = """
from sklearn.metrics import classification_report
classification_report(labels, answers, output_dict=True)
"""


def rows(_: Path) -> Iterator[Row]:
    ours, peer = (median(_seconds(code) for _ in range(3)) for code in (_OURS, _PEER))
    task = "metrics of 10,000 images, with the import"
    yield Row(task, f"{ours:.2f} s", f"scikit-learn {peer:.2f} s", f"{peer / ours:.0f}×", "")


def _seconds(code: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", _PROGRAM.format(code)]))
