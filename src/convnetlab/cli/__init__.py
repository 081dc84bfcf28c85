"""The command line: parse, call, print. It imports PyTorch only once a command runs."""

import atexit
import gc
import io
import sys

from convnetlab.utils.errors import ConvnetlabError, InputError
from convnetlab.utils.memory import tune_memory

__all__ = ["main", "tune_memory"]


def main() -> None:
    """Run the command line. Exit with 2 for bad input, and with 1 for other failures."""
    from convnetlab.cli.commands import app

    # On Windows, a pipe or a file gets a legacy code page, which lacks signs such as ε.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    tune_memory()
    # Importing PyTorch makes a million objects that live to the end. Scanning them costs a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="convnetlab")
    except (ConvnetlabError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
