"""The only place where fleetwatch takes a fact from a sentence of its own.

Earlier releases stored these facts in no other form. Their events are still in the store, and
their processes may share it with ours, so none of the words here may change.
"""

from fleetwatch.model.machine import Power


def power_after_stop(reason: str) -> Power:
    """For a stop's `action.succeeded` that has no `evidence.power`."""
    return Power.HALTED if "still on its host" in reason else Power.STOPPED


def finding_summary(message: str) -> str:
    """For a finding that has no `summary`. Its message ends in what is done about it."""
    return message.rpartition("; ")[0] or message


def holder_name(command: str, pid: int, host: str) -> str:
    """How a process signs a lease. Every release tells a daemon from a sweep by this name."""
    return f"fleetwatch {command}, process {pid} on {host}"


def is_daemon(holder_name: str) -> bool:
    return holder_name.startswith("fleetwatch run,")
