"""A good image classifier from one command, with the evidence to trust it.

The names of `api` load on first use: importing PyTorch takes seconds, and `--help` should not.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from convnetlab.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    # `from convnetlab import cli` asks here first, and must not set off the whole import.
    if (name == "__all__" or not name.startswith("_")) and not find_spec(f"{__name__}.{name}"):
        from convnetlab import api

        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
