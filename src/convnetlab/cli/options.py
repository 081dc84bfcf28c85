"""Arguments and options that several commands share."""

import tomllib
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

from convnetlab.utils.errors import InputError

_READING = "Reading the data"

Data = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A folder of class folders, a table of labels, an .npz file, or a name: digits, "
        "mnist, fashion-mnist, svhn, cifar10, cifar100, tiny-imagenet.",
    ),
]
RunFolder = Annotated[
    str,
    Argument(metavar="RUN", help="A run's folder, or a classifier such as timm/resnet18.a1_in1k."),
]
Model = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="auto, fastnet, lenet, fivelayer, multistage, mlp, timm/NAME or an earlier run.",
    ),
]
Changes = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated."),
]
Epochs = Annotated[int | None, Option(metavar="N", help="Short for --set epochs=N.")]
Effort = Annotated[
    str, Option(metavar="LEVEL", help="How hard to search for a model: quick, normal or best.")
]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")]
Seed = Annotated[int, Option(metavar="N", help="Decides every random draw.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]
NoReport = Annotated[bool, Option("--no-report", help="Do not write report.html.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in --out.")]
ImageSize = Annotated[
    int | None,
    Option(
        metavar="PIXELS",
        help="Read images as squares of this side. By default their own size, up to 224.",
        rich_help_panel=_READING,
    ),
]
Resize = Annotated[
    str, Option(metavar="HOW", help="stretch, crop or pad to that shape.", rich_help_panel=_READING)
]
SplitSeed = Annotated[
    int, Option(metavar="N", help="Decides which images are held out.", rich_help_panel=_READING)
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="ROLE=HEADING",
        help="A table's column for file, label, class, split or group.",
        rich_help_panel=_READING,
    ),
]
GroupBy = Annotated[
    str | None,
    Option(
        metavar="REGEX",
        help="The part of a file's name that gives its group, such as a patient or a video.",
        rich_help_panel=_READING,
    ),
]


def pairs(items: list[str] | None, option: str) -> dict[str, str]:
    """Parse the KEY=VALUE items of a repeated option."""
    result = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not (equals and key.strip()):
            raise InputError(f"{option} takes KEY=VALUE, not '{item}'.")
        result[key.strip()] = value.strip()
    return result


def reading(
    image_size: int | None,
    resize: str,
    split_seed: int,
    columns: list[str] | None,
    group_by: str | None,
) -> dict[str, Any]:
    """Collect the keyword arguments of `load_data`."""
    named = pairs(columns, "--column")
    return {
        "image_size": image_size,
        "resize": resize,
        "split_seed": split_seed,
        "columns": named or None,
        "group_by": group_by,
    }


def settings(changes: list[str] | None, epochs: int | None) -> dict[str, Any]:
    """Parse `--set` and `--epochs` into settings."""
    given = {key: _value(text) for key, text in pairs(changes, "--set").items()}
    return given if epochs is None else given | {"epochs": epochs}


def _value(text: str) -> Any:
    """Parse a value as TOML does, except that text needs no quotes."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text.lower() if text in {'True', 'False'} else text}")[
            "value"
        ]
    return text
