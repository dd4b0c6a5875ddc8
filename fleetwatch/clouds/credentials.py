"""Where an SDK will find credentials, judged by variables and files alone. Nothing is sent."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fleetwatch.util.decoding import decode


@dataclass(frozen=True, slots=True)
class CredentialSource:
    name: str  # in a sentence: "the AZURE_* variables"
    variable: str | None = None  # the one that a service would need; None for a person's files
    expires: bool = False


def first_set(variables: tuple[str, ...]) -> str | None:
    return next((name for name in variables if os.environ.get(name)), None)


def text_if_readable(file: str) -> str:
    with suppress(OSError):
        return decode(Path(os.path.expanduser(file)).read_bytes())
    return ""
