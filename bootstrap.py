"""Run a command in this project's own environment, making that first if need be.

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


def install() -> None:
    """Installs again only when pyproject.toml has changed or the project has moved."""
    stamp = ENVIRONMENT / "installed-from"
    wanted = os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}. The first time takes a few minutes.", file=sys.stderr)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    pip = [PROGRAMS / "python", "-m", "pip", "--disable-pip-version-check", "--quiet"]
    if subprocess.call([*pip, "install", "--editable", ".[dev]"], cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed; pip's messages are above.")
    stamp.write_bytes(wanted)


def main(command: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script runs before pip can check
        sys.exit("convnetlab needs Python 3.11 or newer.")
    if not command:
        sys.exit(__doc__)
    install()
    program = shutil.which(command[0], path=PROGRAMS)
    if program is None:
        sys.exit(f"There is no program '{command[0]}' in {PROGRAMS}.")
    try:
        return subprocess.call([program, *command[1:]])
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
