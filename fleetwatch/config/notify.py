"""Where notifications go. A channel's URL is a secret, so no message here repeats a value."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    ModelWrapValidatorHandler,
    StrictInt,
    ValidationError,
    model_validator,
)
from pydantic_core import InitErrorDetails

from fleetwatch.config.values import Duration, LocalPath, OneOrMore, Table, Text, matching
from fleetwatch.model import notifications
from fleetwatch.model.events import SENTENCES
from fleetwatch.util.shipped import shipped
from fleetwatch.util.text import did_you_mean


def check_url(text: str) -> str:
    is_sound = re.fullmatch(r"[a-zA-Z][a-zA-Z0-9]{0,30}://[^\x00-\x1f]*", text) is not None
    if is_sound and text.lower().startswith(("http://", "https://")):
        try:
            parts = urlsplit(text)
            is_sound = bool(parts.hostname) and parts.port != 0 and " " not in text
        except ValueError:
            is_sound = False
    if not is_sound:
        raise ValueError(
            'is not a URL; write one such as "https://example.com/hook", or one of Apprise\'s'
        )
    return text


_Name = Annotated[
    Text, matching(r"\w[\w .-]{0,62}", "must be up to 63 letters, digits, spaces or . _ -")
]
_Variable = Annotated[
    Text, matching(r"[A-Za-z_][A-Za-z0-9_]*", 'must name a variable, such as "SLACK_WEBHOOK"')
]
_Pattern = Annotated[
    Text, matching(r"[a-z_.*?!\[\]]+", 'must hold patterns, such as "attention.*" or "job.done"')
]


def _matches_an_event(pattern: str) -> str:
    """A typo here would leave the user waiting for messages that never come."""
    events = [*notifications.ALERT_EVENTS, *SENTENCES]
    if not any(fnmatchcase(event, pattern) for event in events):
        families = {f"{event.partition('.')[0]}.*" for event in events}
        hint = (
            did_you_mean(pattern, families if "*" in pattern else events)
            or f"; see {shipped('docs/notifications.md')}"
        )
        raise ValueError(f'has "{pattern}", which matches no event{hint}')
    return pattern


_Events = Annotated[tuple[Annotated[_Pattern, AfterValidator(_matches_an_event)], ...], OneOrMore]


def _no_url(value: object) -> object:
    if ":/" in str(value):  # Path has collapsed "://" to ":/"
        raise ValueError("must be the path of a file that holds the URL; a URL itself goes in url")
    return value


class NotifySettings(Table):
    """A [[notify]] table."""

    url: Annotated[Text, AfterValidator(check_url)] | None = Field(None, repr=False)
    # Read only when sending, so that `status` works for a user who may not read the secret.
    url_file: Annotated[LocalPath, AfterValidator(_no_url)] | None = None
    url_env: _Variable | None = None
    name: _Name | None = None
    events: _Events = ("attention.*",)
    fleets: Annotated[tuple[_Name, ...], OneOrMore] = ()
    patience: Duration = 600
    gather: Duration = 30
    per_hour: Annotated[StrictInt, Field(ge=1, le=3600)] = 4

    @model_validator(mode="wrap")
    @classmethod
    def _without_echoing_values(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            table = validate(data)
        except ValidationError as error:
            faults: list[InitErrorDetails] = [
                {
                    "type": fault["type"],
                    "loc": fault["loc"],
                    "input": None,
                    "ctx": fault.get("ctx", {}),
                }
                for fault in error.errors()
            ]
            raise ValidationError.from_exception_data(cls.__name__, faults) from None
        if [table.url, table.url_file, table.url_env].count(None) != 2:
            raise ValueError("needs one of url, url_file and url_env, and only one")
        return table
