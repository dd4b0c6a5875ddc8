"""What the adapters tell a person, and what they keep to themselves."""

import logging
import warnings

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.model.machine import Action, Machine
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.text import plain
from fleetwatch.util.redaction import redact

_MESSAGE_LIMIT = 500


def error(
    kind: Trouble, code: str, cause: str, hint: str = "", retry_after: float | None = None
) -> CloudError:
    """An error that is safe to log. A long cause is cut short, so that the hint survives."""
    message = plain(redact(cause), _MESSAGE_LIMIT - len(hint))
    if hint:
        message = f"{message.removesuffix('.')}; {hint}"
    return CloudError(Failure(kind, plain(redact(code), 80), message, retry_after, hint))


def refuse_if_unsafe(action: Action, machine: Machine) -> None:
    """The last check on the calls that can lose a machine. The cloud itself may not refuse."""
    risky = action in (Action.STOP, Action.REDEPLOY, Action.REPLACE)
    if risky and action not in machine.can | machine.can_at_a_loss:
        reason = machine.why_not or "its cloud offers no safe way to"
        raise error(Trouble.UNSUPPORTED, "Unsafe", f"will not {action} {machine.name}: {reason}")


class Notices:
    """Warnings about reads that a listing can do without. Each is logged once."""

    def __init__(self) -> None:
        self._given: set[tuple[str, Trouble]] = set()

    def warn(self, consequence: str, failure: Failure) -> None:
        if (consequence, failure.kind) not in self._given:
            self._given.add((consequence, failure.kind))
            logging.getLogger("fleetwatch").warning("%s: %s", consequence, failure.message)


def silence(*packages: str) -> None:
    """Keep an SDK off the terminal. Whatever matters reaches the user as a Failure."""
    for package in packages:
        logger = logging.getLogger(package)
        logger.handlers = [logging.NullHandler()]
        logger.propagate = False
        warnings.filterwarnings("ignore", module=rf"{package}(\.|$)")
