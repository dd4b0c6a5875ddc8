"""Where a fleet's per-worker counts come from."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fleetwatch.config.table import Table
from fleetwatch.config.values import Duration, Text, Url


class Queue(Table):
    url: Url | None = None
    command: Text | None = None
    counts: Literal["failed", "in_flight"]
    path: Text | None = None
    factor: Annotated[float, Field(gt=1, strict=True, allow_inf_nan=False)] = 5
    at_least: Annotated[int, Field(ge=1, strict=True)] = 10
    timeout: Duration = 10

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.url is None) == (self.command is None):
            raise ValueError("needs either a url or a command, and not both")
        return self
