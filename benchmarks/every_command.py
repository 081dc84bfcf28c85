"""Each command as a process, and the same work as a call in a process that is running already."""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import convnetlab as cnl
from benchmarks.measure import Row, command, seconds
from benchmarks.other_sets import write_folder

_PREDICTED, _EXPLAINED, _ATTACKED = 2000, 16, 500

Job = tuple[list[object], Callable[[], object]]


def rows(data: Path) -> Iterator[Row]:
    for name, source in {"digits": "digits", "fashion-mnist": data / "fashion-mnist"}.items():
        with tempfile.TemporaryDirectory() as scratch, cnl.quiet():
            for job, (arguments, call) in _jobs(source, Path(scratch)).items():
                whole, empty = command(job, *arguments), str(Path(scratch, f"cache of {job}"))
                with mock.patch.dict(os.environ, CONVNETLAB_CACHE=empty):
                    ours = f"{whole}; in Python {seconds(call):.1f} s"
                yield Row(f"`{job}`, {name}", ours, "", "", "")


def _jobs(source: str | Path, scratch: Path) -> dict[str, Job]:
    """In an order in which each finds what it needs."""
    data = cnl.load_data(source)
    run, other, new, few = (scratch / name for name in ("run", "other", "new", "few"))
    write_folder(new, data.test.sample(_PREDICTED, 0, "benchmark"))
    write_folder(few, shown := data.test.sample(_EXPLAINED, 0, "benchmark"))
    attacked, target = data.test.sample(_ATTACKED, 0, "attacked"), data.classes[0]
    cnl.fit(data, model="lenet", steps=200, out=other, report=False)
    return {
        "fit": (
            [source, "--model=fastnet", "--out", run],
            lambda: cnl.fit(source, model="fastnet", out=scratch / "fitted"),
        ),
        "predict": ([run, new], lambda: cnl.predict(run, new)),
        "evaluate": ([run, source], lambda: cnl.evaluate(run, source)),
        "check": ([source], lambda: cnl.report(cnl.check(source), out=scratch / "check.html")),
        "study": (
            ["optimisers", source, "--seeds=2", "--set=steps=200"],
            lambda: cnl.study("optimisers", source, seeds=2, out=scratch / "study", steps=200),
        ),
        "ensemble": (
            [run, other, "--out=both"],
            lambda: cnl.ensemble([run, other], out=scratch / "both"),
        ),
        "explain": (
            [run, few],
            lambda: cnl.explain(cnl.load(run), shown.images, method="smoothgrad"),
        ),
        "attack": (
            [run, source, f"--limit={_ATTACKED}"],
            lambda: cnl.attack(cnl.load(run), attacked.images, attacked.labels),
        ),
        "fool": (
            [run, "--target", target, "--out=fooled.png"],
            lambda: cnl.fool(cnl.load(run), target),
        ),
        "report": ([run], lambda: cnl.report(run)),
        "export": ([run, "--out=run.onnx"], lambda: cnl.export(run, scratch / "run.onnx")),
    }
