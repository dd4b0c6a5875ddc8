"""The two ways in which the lab says no."""

from dataclasses import dataclass


class LabError(Exception):
    """The lab cannot do what its operator asked. The message says why, and what to do."""


@dataclass
class ApiError(Exception):
    """A cloud refuses a request. Each API renders this in its own format."""

    status: int
    code: str
    message: str
    retry_after: int | None = None
