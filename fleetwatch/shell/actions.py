"""The user's `reboot` and `move` commands, in the terms of a cloud's calls."""

from fleetwatch.model.machine import Action
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.shell.runs import Run

ACTIONS = {"reboot": Action.REBOOT, "move": Action.REDEPLOY}  # by the config's key


def failure_of(run: Run) -> Failure:
    """It may have done half its work, so the host is probed before it is run again."""
    assert run.result
    return Failure(Trouble.UNCERTAIN, f"Exit{run.result.status}", run.told())
