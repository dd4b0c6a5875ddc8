"""What a fleet asks its probes to look at."""

from typing import Annotated

from pydantic import Field, StrictInt

from fleetwatch.config.table import Table


class Probing(Table):
    gpus: Annotated[StrictInt, Field(ge=0)] | None = None
