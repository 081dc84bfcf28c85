"""What bootstrap.py and CI ask pip for. Nothing is installed."""

import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


@pytest.fixture
def bootstrap(monkeypatch):
    """Run a copy of the script, and return the arguments of its calls of pip."""
    for path in (*ROOT.glob("*.txt"), ROOT / "pyproject.toml", ROOT / "bootstrap.py"):
        shutil.copy(path, ".")
    main = runpy.run_path("bootstrap.py")["main"]

    def run(*command, platform="linux", has_gpu=False, has_cpu_wheels=True):
        calls = []

        def call(arguments, **_):
            calls.append(" ".join(map(str, arguments)))
            return int("/whl/cpu" in calls[-1] and not has_cpu_wheels)

        with monkeypatch.context() as patch:
            patch.setattr("venv.create", lambda folder, **_: folder.mkdir(exist_ok=True))
            patch.setattr(subprocess, "call", call)
            patch.setattr(
                shutil, "which", lambda n, **_: n if has_gpu or n != "nvidia-smi" else None
            )
            patch.setattr(sys, "platform", platform)
            assert main(list(command)) == 0
        assert calls.pop() == " ".join(command)
        return calls

    return run


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("convnetlab fit digits", "."),
        ("convnetlab fit export", "."),
        ("convnetlab export run --out a.onnx", ".[export]"),
        ("convnetlab study pooling digits --cluster=address", ".[cluster]"),
        ("pytest", ".[test]"),
        ("ruff check", ".[dev]"),
    ],
)
def test_a_command_installs_only_what_it_needs_and_only_once(bootstrap, command, target):
    calls = bootstrap(*command.split())
    assert calls[-1].endswith(f"--editable {target}")
    assert all("--constraint constraints.txt" in call for call in calls)
    assert not bootstrap(*command.split())


def test_another_job_or_other_versions_install_again(bootstrap):
    bootstrap("convnetlab")
    assert bootstrap("pytest")
    assert not bootstrap("convnetlab")
    Path("constraints.txt").write_text("torch==3")
    assert bootstrap("convnetlab")


@pytest.mark.parametrize(
    ("machine", "is_asked"),
    [({}, True), ({"has_gpu": True}, False), ({"platform": "darwin"}, False)],
)
def test_linux_without_a_gpu_gets_pytorch_without_cuda(bootstrap, machine, is_asked):
    first = bootstrap("convnetlab", **machine)[0]
    assert ("/whl/cpu" in first and first.endswith("torch torchvision")) == is_asked


def test_without_the_cpu_wheels_the_usual_ones_serve(bootstrap, capsys):
    assert bootstrap("convnetlab", has_cpu_wheels=False)[-1].endswith("--editable .")
    assert "comes with CUDA" in capsys.readouterr().err


def pins(text):
    return dict(line.split("==") for line in text.splitlines() if "==" in line)


def test_every_requirement_is_pinned_to_a_version_that_it_allows():
    pinned = pins((ROOT / "constraints.txt").read_text("utf-8"))
    lines = PROJECT["dependencies"] + [
        n for name in EXTRAS.keys() - {"bench"} for n in EXTRAS[name]
    ]
    for requirement in map(Requirement, lines):
        if requirement.name != PROJECT["name"]:
            assert pinned[requirement.name] in requirement.specifier


def test_ci_installs_every_declared_minimum():
    pinned = pins(subprocess.check_output([sys.executable, ROOT / ".ci/minimum.py"], text=True))
    for line in PROJECT["dependencies"] + EXTRAS["export"] + EXTRAS["cluster"]:
        name = Requirement(line).name
        assert line == f"{name}>={pinned[name]}"
