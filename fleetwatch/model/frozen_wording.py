"""The only place where fleetwatch parses facts out of its own messages.

Earlier releases stored these facts in no other form. Their events are still in the store, and their
processes may share it with ours, so none of the words here may change.
"""

from fleetwatch.model.machine import Power


def power_after_stop(reason: str) -> Power:
    """The power state after a stop whose `action.succeeded` event has no `evidence.power`."""
    return Power.HALTED if "still on its host" in reason else Power.STOPPED


def finding_summary(message: str) -> str:
    """The summary of a finding stored without one: its message, less the closing remedy."""
    return message.rpartition("; ")[0] or message


def holder_name(command: str, pid: int, host: str) -> str:
    """A lease holder's name. Every release uses it to distinguish a daemon from a sweep."""
    return f"fleetwatch {command}, process {pid} on {host}"


def is_daemon(holder_name: str) -> bool:
    return holder_name.startswith("fleetwatch run,")
