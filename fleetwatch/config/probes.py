"""What a fleet asks its probes to look at."""

import re
import warnings
from collections import Counter
from typing import Annotated, Literal, TypeVar, get_args

from pydantic import AfterValidator, Field, PlainValidator, StrictBool, StrictInt, StrictStr

from fleetwatch.config.values import Duration, OneOrMore, Table, Text, Url, matching, parse_duration

Occasion = Literal["boot", "idle", "repair"]


def _period(value: object) -> object:
    try:
        return value if value in get_args(Occasion) else parse_duration(value)
    except ValueError:
        raise ValueError(
            'is not a period; write "boot", "idle", "repair", or a duration such as "5m"'
        ) from None


def _extended_regex(text: str) -> str:
    """Catch patterns that grep would accept but misread. Only grep can check one fully."""
    if re.search(r"\\[dD]|\(\?|[\0\n]", text.replace("\\\\", "")):
        raise ValueError(r"is not for grep -E; write one line, with [0-9] for \d and no (?...)")
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of grep's POSIX classes
            matches_anything = re.search(text, "")
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error.msg}") from None
    if matches_anything:
        raise ValueError("matches every line; make it narrower")
    return text


Count = Annotated[StrictInt, Field(ge=0)]
Percent = Annotated[StrictInt, Field(ge=1, le=100)]
Name = Annotated[Text, matching(r"[A-Za-z0-9_-]{1,40}", "must be up to 40 letters, digits, _ or -")]
Command = Annotated[Text, matching(r"[^\0]{1,16000}", "must be text of up to 16,000 characters")]
GuestPath = Annotated[Text, matching(r"[^\0\n]+", "must be a path on one line")]
MountPoint = Annotated[Text, matching(r"/[^\0\n]*", "must be a path that begins with /")]
Unit = Annotated[Text, matching(r"\w[\w:.@\\-]*", "is not the name of a systemd unit")]
Consequence = Literal["warn", "reboot", "move"]


class Named(Table):
    """What a pattern and a check have in common."""

    name: Name
    verdict: Consequence = "warn"


class UserPattern(Named):
    """A [[fleet.pattern]] table: a line to look for in the job's logs."""

    match: Annotated[StrictStr, AfterValidator(_extended_regex)]


class UserCheck(Named):
    """A [[fleet.check]] table: a command that judges the machine by its exit code."""

    command: Command
    timeout: Duration = 10
    every: Annotated[float | Occasion, PlainValidator(_period)] | None = None


_Entry = TypeVar("_Entry", bound=Named)


def _distinct(entries: tuple[_Entry, ...]) -> tuple[_Entry, ...]:
    for name, times in Counter(entry.name for entry in entries).items():
        if times > 1:
            raise ValueError(f'has two named "{name}"; give each its own name')
    return entries


class ProbeSettings(Table):
    """The keys of a [[fleet]] table that its probes read."""

    gpus: Count | None = None
    tripwire: StrictBool = True
    kernel_log: StrictBool = True

    disk_percent: Percent = 90
    memory_percent: Percent = 97
    mounts: Annotated[tuple[MountPoint, ...], OneOrMore] = ()
    units: Annotated[tuple[Unit, ...], OneOrMore] = ()
    infiniband_ports: Count | None = None

    logs: Annotated[tuple[GuestPath, ...], OneOrMore] = ()
    log_units: Annotated[tuple[Unit, ...], OneOrMore] = ()
    pattern: Annotated[tuple[UserPattern, ...], AfterValidator(_distinct)] = ()
    heartbeat: GuestPath | None = None
    heartbeat_age: Duration = 600

    notices: Literal["off", "azure", "ec2"] = "off"
    metadata_url: Url = "http://169.254.169.254"

    check: Annotated[tuple[UserCheck, ...], AfterValidator(_distinct)] = ()

    @property
    def reads_notices(self) -> bool:
        return self.notices != "off"

    @property
    def restart_delay(self) -> float:
        """How long the cloud may delay a restart of a guest that reads its notices."""
        return 15 * 60 if self.notices == "azure" else 0
