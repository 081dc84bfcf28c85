"""Print pip constraints: each minimum version of pyproject.toml, and the tested one of the rest."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
groups = project["dependencies"], *project["optional-dependencies"].values()
minimum = dict(line.split(">=") for group in groups for line in group if ">=" in line)
lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
tested = dict(line.split("==") for line in lines if "==" in line)
for name, version in (tested | minimum).items():
    print(f"{name}=={version}")
