"""Run a command in this project's own environment, after installing what the command needs.

python3 bootstrap.py convnetlab fit digits
python3 bootstrap.py pytest
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PINS = ROOT / "constraints.txt"
CPU_WHEELS = "https://download.pytorch.org/whl/cpu"
EXTRAS = {"dask": ["cluster"], "pytest": ["test"], "python": ["cluster", "export"]}


def extras_for(command: list[str]) -> list[str]:
    """Name the extras of pyproject.toml that a command needs."""
    program, *arguments = command
    if program not in {"convnetlab", "torchrun"}:
        return EXTRAS.get(program, ["dev"])
    needs = {
        "cluster": any(argument.partition("=")[0] == "--cluster" for argument in arguments),
        "export": arguments[:1] == ["export"],
    }
    return [extra for extra, is_needed in needs.items() if is_needed]


def install(extras: list[str]) -> None:
    """Install the project with these extras, unless that is done and nothing has changed since."""
    stamp = ENVIRONMENT / "-".join(["installed", *extras])
    wanted = os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes() + PINS.read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}. The first time takes a few minutes.", file=sys.stderr)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    # Only on Linux does PyPI's PyTorch bring CUDA with it.
    if sys.platform == "linux" and not shutil.which("nvidia-smi"):
        index = "--index-url", CPU_WHEELS, "--retries=0", "--timeout=15"
        if not pip_install(*index, "--no-deps", "torch", "torchvision", stderr=subprocess.DEVNULL):
            print(f"Cannot use {CPU_WHEELS}, so PyTorch comes with CUDA.", file=sys.stderr)
    if not pip_install("--editable", f".[{','.join(extras)}]" if extras else "."):
        sys.exit("The installation failed; pip's messages are above.")
    stamp.write_bytes(wanted)


def pip_install(*arguments: str, stderr: int | None = None) -> bool:
    """Install at the tested versions, and return whether that worked."""
    pip = [PROGRAMS / "python", "-m", "pip", "--disable-pip-version-check", "--quiet"]
    command = [*pip, "install", "--constraint", PINS.name, *arguments]
    return subprocess.call(command, cwd=ROOT, stdout=sys.stderr, stderr=stderr) == 0


def main(command: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script runs before pip can check
        sys.exit("convnetlab needs Python 3.11 or newer.")
    if not command:
        sys.exit(__doc__)
    install(extras_for(command))
    program = shutil.which(command[0], path=PROGRAMS)
    if program is None:
        sys.exit(f"There is no program '{command[0]}' in {PROGRAMS}.")
    try:
        return subprocess.call([program, *command[1:]])
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
