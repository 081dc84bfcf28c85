"""The base of every group of settings."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from convnetlab.utils.errors import InputError, unknown


class Settings(BaseModel):
    """A frozen, validated value."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_inf_nan="strings",
        defer_build=True,
    )


Part = TypeVar("Part", bound=Settings)
Table = dict[str, Any]
"""Settings by name, as a TOML file has them, before they are validated."""


def _as_list(value: Any) -> Any:
    """Let `32` and `32,64` stand for `[32]` and `[32, 64]`."""
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int | float) else value


Sizes = Annotated[tuple[PositiveInt, ...], BeforeValidator(_as_list)]
Scales = Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], BeforeValidator(_as_list)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]


def when_true(strength: float) -> BeforeValidator:
    """Let `true` stand for a usual strength."""
    return BeforeValidator(lambda value: strength if value is True else value)


def validate(kind: type[Part], values: Mapping[str, Any]) -> Part:
    """Validate values, and raise pydantic's first complaint as a short `InputError`."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key, problem = next(map(str, first["loc"]), ""), first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            raise unknown("key", key, kind.model_fields) from None
        what = f"{key} = {values[key]!r}" if key in values else key or "these settings"
        raise InputError(f"Cannot use {what}: {problem[0].lower()}{problem[1:]}.") from None
