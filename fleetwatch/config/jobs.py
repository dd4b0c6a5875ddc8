"""The kinds of value that only a [[job]] holds."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, PlainValidator

from fleetwatch.config.values import Text

# What a shell would expand. Taken as it is, such a path would never exist, and so always stall.
_NOT_EXPANDED = re.compile(r"[$*`\n]|^~(?!/)|\{(?!(?:rank|generation)\})")


def _retries(value: object) -> object:
    if value != "forever" and not (type(value) is int and value >= 0):
        raise ValueError('must be a whole number from 0 up, or "forever"')
    return value


def _progress(text: str) -> str:
    if _NOT_EXPANDED.search(text):
        raise ValueError(
            'is not expanded by a shell; write "output", or one path such as "~/step", in which '
            "only {rank} and {generation} are filled in"
        )
    return text


Retries = Annotated[int | Literal["forever"], PlainValidator(_retries)]
ProgressSource = Annotated[Text, AfterValidator(_progress)]
