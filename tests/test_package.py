"""The built package, away from the checkout. Its dependencies are those of this environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from convnetlab.cli.commands import app

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def pip(verb, *arguments):
    run(
        sys.executable,
        "-m",
        "pip",
        verb,
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        *arguments,
    )


def as_wheel(project):
    pip("wheel", "--wheel-dir", "dist", project)
    return next(Path("dist").glob("*.whl"))


def as_git_url(project):
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "all"]):
        run("git", *arguments, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_the_installed_package_does_the_main_job(packaged, tmp_path, photos):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "src", project / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    pip("install", "--target", site, packaged(project))
    shutil.rmtree(project / "src")

    environment = os.environ | {"PYTHONPATH": str(site)}
    where = run(sys.executable, "-c", "import convnetlab as c; print(c.__file__)", env=environment)
    assert Path(where.strip()).is_relative_to(site)
    program = shutil.which("convnetlab", path=site / "bin")
    assert run(program, "--version", env=environment).startswith("convnetlab 0.")
    result = json.loads(run(program, "fit", photos, "--epochs=9", "--json", env=environment))
    assert result["accuracy"] > 0.9
    assert Path(result["path"], "report.html").exists()
    assert (site / "convnetlab/py.typed").exists()
    assert list(site.glob("*.dist-info/licenses/LICENSE"))


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_each_commands_help_has_an_example(cli, name):
    assert f"Example: convnetlab {name}" in cli(name, "--help").out


def test_the_shell_completes_commands(cli, monkeypatch):
    monkeypatch.setenv("_CONVNETLAB_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "convnetlab ex")
    monkeypatch.setenv("COMP_CWORD", "1")
    assert cli().out.split() == ["explain", "export"]
