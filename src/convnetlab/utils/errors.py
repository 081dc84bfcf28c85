"""The errors that users can mend, and help with wording them."""

import difflib
from collections.abc import Iterable, Sequence


class ConvnetlabError(Exception):
    """A failure whose message names its cause and its remedy."""


class InputError(ConvnetlabError, ValueError):
    """The data, a path or a setting cannot be used."""


class TooLargeError(InputError):
    """A net would not fit in memory."""


class UnavailableError(InputError):
    """Pretrained weights cannot be had."""


class DivergedError(ConvnetlabError):
    """Training stopped producing finite numbers."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """Build the error for a name that is none of `choices`, suggesting the nearest of them."""
    options = list(choices)
    nearest = [option for option in options if option.casefold() == name.casefold()]
    nearest = nearest or difflib.get_close_matches(name, options, n=1)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from {some(options, 40)}."
    return InputError(f"Unknown {kind} '{name}'. {hint}")


def some(items: Sequence[object], limit: int = 5) -> str:
    """Join the first few items for a message, with a count of the others."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"
