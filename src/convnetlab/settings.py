"""The base of every group of settings."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt


class Settings(BaseModel):
    """A frozen, validated value."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_inf_nan="strings",
        defer_build=True,
    )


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
