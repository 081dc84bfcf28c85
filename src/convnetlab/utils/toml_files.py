"""Reading a user's TOML file, or a built-in one by its name."""

import tomllib
from importlib import resources

from convnetlab.utils.errors import InputError, unknown
from convnetlab.utils.files import StrPath, as_path
from convnetlab.utils.settings import Table


def read_toml(source: StrPath, kind: str, package: str) -> Table:
    """Read a file, or the one of that name in `package`. `kind` is its name in messages."""
    path, names = as_path(source), built_in_names(package)
    if not path.is_file() and str(source) not in names:
        if path.suffix or len(path.parts) > 1:
            raise InputError(f"There is no {kind} file {source}.")
        raise unknown(kind, str(source), names)
    file = resources.files(package) / f"{source}.toml" if str(source) in names else path
    try:
        table = tomllib.loads(file.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source} is not valid TOML: {error}.") from None
    if not table:
        raise InputError(f"The {kind} file {source} is empty.")
    return table


def built_in_names(package: str) -> list[str]:
    """List the TOML files of a package, without their suffix."""
    files = (file.name for file in resources.files(package).iterdir())
    return sorted(name.removesuffix(".toml") for name in files if name.endswith(".toml"))
