"""What the engine asks of a cloud, and how a cloud reports errors. No SDK type gets past it."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, runtime_checkable

from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind, LaunchRequest, Operation
from fleetwatch.model.cloud_events import CloudEvent
from fleetwatch.model.cloud_tasks import CloudTask
from fleetwatch.model.machine import Action, Machine
from fleetwatch.model.spot_requests import SpotRequest
from fleetwatch.util.redaction import redact
from fleetwatch.util.text import plain

Listing = Sequence[Machine] | CloudFailure  # all of one fleet's machines, or the failure

_MESSAGE_LIMIT = 500


class Cloud(Protocol):
    """One account. Every method has a timeout, and raises only CloudError."""

    async def list(self, fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
        """By fleet name: all the machines that it selects, or a failure. Never a partial list."""

    async def get(self, machine: Machine) -> Machine | None:
        """Read one machine afresh, addresses included. None if it no longer exists."""

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        """Send the action at most once. Returns a token for `poll`, if the cloud gives one.

        `force` makes a STOP cut the power, even of a machine that is stuck stopping.
        """

    async def poll(self, token: str) -> Operation:
        """Ask once how an accepted call is going. The token may come from another process."""

    async def cloud_events(self, fleet: Fleet, since: float) -> Sequence[CloudEvent]:
        """The cloud's events since that wall time, without duplicates, oldest first.

        The events cover the fleet's machines, including deleted ones, and may cover others. No
        earlier listing is needed. Raises if it cannot read who stopped or deleted a machine.
        """

    async def close(self) -> None: ...


@runtime_checkable
class SupportsLaunch(Protocol):
    """A cloud that can make new machines."""

    async def launch(self, launch: LaunchRequest) -> str:
        """Returns the new machine's id. A repeat returns the same id and launches nothing."""


@runtime_checkable
class SupportsEviction(Protocol):
    """A cloud that will evict a spot machine on request, for a drill."""

    async def evict(self, machine: Machine) -> None:
        """Send the request at most once. Refuses a machine that an eviction would delete."""


@runtime_checkable
class SupportsRecall(Protocol):
    """A cloud whose listings are more accurate if it is given the stored machines."""

    def recall(self, machines: Iterable[Machine]) -> None:
        """Note what an earlier process listed, to tell a deleted group from a mistyped one."""


@runtime_checkable
class SupportsTasks(Protocol):
    """A cloud that runs tasks on its machines itself, as Azure Batch does."""

    async def tasks(self, fleet: Fleet, since: float) -> Sequence[CloudTask]:
        """The fleet's tasks that are running, or have changed state since that wall time."""


@runtime_checkable
class SupportsConsole(Protocol):
    """A cloud that keeps what a machine writes to its serial console."""

    async def console(self, machine: Machine) -> str:
        """The end of that output, as the guest wrote it. The read delays no other call."""


@runtime_checkable
class SupportsSpotRequests(Protocol):
    """A cloud whose spot requests can launch a successor to a terminated machine."""

    async def successors(self, requests: Mapping[str, SpotRequest]) -> Mapping[str, Machine | None]:
        """By id, each request's machine, or None if it may yet launch one. Omits the others."""


class CloudError(Exception):
    """A call to a cloud failed. Make one with `cloud_error`, which hides secrets."""

    def __init__(self, failure: CloudFailure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def cloud_error(
    kind: ErrorKind, code: str, cause: str, hint: str = "", retry_after: float | None = None
) -> CloudError:
    """An error that is safe to log. A long cause is cut short, so that the hint survives."""
    message = plain(redact(cause), _MESSAGE_LIMIT - len(hint))
    if hint:
        message = f"{message.removesuffix('.')}; {hint}"
    return CloudError(CloudFailure(kind, plain(redact(code), 80), message, retry_after, hint))


def bad_answer(cause: str) -> CloudError:
    """The cloud answered, but not in a form that can be used."""
    return cloud_error(ErrorKind.UNCERTAIN, "BadAnswer", cause)


def refuse_if_unsafe(action: Action, machine: Machine) -> None:
    """The final check before a call that can destroy a machine. The cloud might not refuse it."""
    risky = action in (Action.STOP, Action.REDEPLOY, Action.REPLACE)
    if risky and action not in machine.can | machine.can_at_a_loss:
        reason = machine.why_not or "its cloud offers no safe way to do that"
        raise cloud_error(
            ErrorKind.UNSUPPORTED, "Unsafe", f"will not {action} {machine.name}: {reason}"
        )


class ReadWarnings:
    """Warns of failed reads that a listing can do without. Each warning is logged once."""

    def __init__(self) -> None:
        self._given: set[tuple[str, ErrorKind]] = set()

    def warn(self, consequence: str, failure: CloudFailure) -> None:
        if (consequence, failure.kind) not in self._given:
            self._given.add((consequence, failure.kind))
            logging.getLogger("fleetwatch").warning("%s: %s", consequence, failure.message)


def silence_sdk(*packages: str) -> None:
    """Keep an SDK off the terminal. What the user needs to know arrives as a CloudError."""
    for package in packages:
        logger = logging.getLogger(package)
        logger.handlers = [logging.NullHandler()]
        logger.propagate = False
        warnings.filterwarnings("ignore", module=rf"{package}(\.|$)")
