"""All that differs from one cloud to the next.

Every command loads every provider, so a provider's module imports its SDK only inside methods.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic

from fleetwatch.clouds.discovery import Discovery, FleetT
from fleetwatch.clouds.protocol import Cloud, CloudError
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.machine import Action, Machine
from fleetwatch.util.text import decode

# PART credentials
# Where an SDK will find credentials, judged by variables and files alone. Nothing is sent.


@dataclass(frozen=True, slots=True)
class CredentialSource:
    name: str  # in a sentence: "the AZURE_* variables"
    variable: str | None = None  # the one that a service would need; None for a person's files
    expires: bool = False


def first_set_variable(variables: tuple[str, ...]) -> str | None:
    return next((name for name in variables if os.environ.get(name)), None)


def text_if_readable(file: str) -> str:
    with suppress(OSError):
        return decode(Path(os.path.expanduser(file)).read_bytes())
    return ""


# PART provider

if TYPE_CHECKING:
    from fleetwatch.shell.runner import CommandRunner

MachinesByAction = Mapping[
    Action, Sequence[Machine]
]  # the machines that each action may be used on


@dataclass(frozen=True, slots=True)
class Right:
    """One permission that a fleet needs, and whether its credentials have it."""

    name: str
    granted: bool | None  # None: it cannot be known without acting
    detail: str = ""  # where it is missing, or why it is not known
    hint: str = ""
    otherwise: str = ""  # what is lost without it, if fleetwatch can do without


@dataclass(frozen=True, slots=True)
class SdkExtra:
    """An SDK that is installed only by `pip install 'fleetwatch[NAME]'`."""

    name: str
    package: str
    module: str


class Provider(ABC, Generic[FleetT]):
    """One kind of cloud. To watch and repair takes a name, a fleet class and `connect`.

    The rest serves `init` and `doctor`, which say so where a provider leaves a part out.
    """

    name: str  # a fleet's `cloud`
    title: str  # in a sentence
    # Its config keys, and all that policy knows of the cloud: lags, sizes and launch choices.
    fleet_class: type[FleetT]
    discovery: Discovery | None = None
    extra: SdkExtra | None = None
    variables: tuple[str, ...] = ()  # what its SDK reads from the environment, credentials aside
    replacement_keys = "a size and a replace command"  # with which a fleet gets new machines

    @abstractmethod
    def connect(self, fleet: FleetT, runner: CommandRunner | None = None) -> Cloud:
        """A client for the fleet's account. Nothing is sent, and nothing fails, until it is used.

        `runner` is for a provider that acts by running the user's commands.
        """

    async def list_once(self, fleet: FleetT) -> Sequence[Machine]:
        """With a client of its own. Raises CloudError."""
        cloud = self.connect(fleet)
        try:
            listing = (await cloud.list([fleet]))[fleet.name]
        finally:
            await cloud.close()
        if isinstance(listing, CloudFailure):
            raise CloudError(listing)
        return listing

    def credential_source(self, fleet: FleetT) -> CredentialSource | None:
        """Where its SDK will find credentials, if variables and files tell. Nothing is sent."""
        return None

    async def rights(
        self, fleet: FleetT, machines: Sequence[Machine], actions: MachinesByAction
    ) -> list[Right]:
        """Test what watching and these actions need, and change nothing. Raises CloudError."""
        return [Right("any right", None, f"fleetwatch cannot test rights on {self.title}")]

    async def move_cost(self, fleet: FleetT, machines: Sequence[Machine]) -> str | None:
        """What a move does to these machines, as the rest of the sentence "A move ..."."""
        return None

    def hint_to_allow_move(self, fleet: FleetT, machine: Machine) -> str:
        """What to change so that this machine can be moved, if anything would help."""
        if not machine.can_at_a_loss:
            return ""
        needs = [] if fleet.allow_replace else ["allow_replace = true"]
        has_successor = machine.owner or fleet.fills_vacancies
        if machine.can_at_a_loss == {Action.REPLACE} and not has_successor:
            needs.append(self.replacement_keys)
        return f"if its OS disk may be lost, set {', with '.join(needs)}"
