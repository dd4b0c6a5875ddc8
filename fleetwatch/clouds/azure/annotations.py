"""What Resource Health's notes on a VM mean.

In the Activity Log a note's title is a few words or its annotation's whole description, and its
details are empty or the annotation's name. So each rule matches the words that all three share.
"""

import re
from dataclasses import dataclass

from fleetwatch.model.trace import Actor, Happening


@dataclass(frozen=True, slots=True)
class Meaning:
    what: Happening
    wording: str  # completes "it was ..."
    actor: Actor = Actor.CALLER


def _by_azure(what: Happening, wording: str) -> Meaning:
    return Meaning(what, wording, Actor.PLATFORM)


def _by_guest(what: Happening, wording: str) -> Meaning:
    return Meaning(what, wording, Actor.GUEST)


EVICTED = _by_azure(Happening.EVICTED, "evicted by Azure")
_MOVE = "(redeploy|migrat)"
_UNPLANNED = "(fail|repair|unplanned)"
_PLANNED = r"(?!.*unplanned).*(planned|maintenance)"
_ADVICE = re.compile(r"\b(you (may|can)|we strongly advise)\b[^.]*")  # "You may try to redeploy"

# The first match decides.
_WHOEVER = (
    ("preempt", EVICTED),
    ("live ?migration|freeze|degraded|scheduledfor", None),  # a pause or a forecast, not a boot
    (
        "machine ?crashed(?!.*host)|guest os crash",
        _by_guest(Happening.REBOOTED, "rebooted by a crash of its OS"),
    ),
)
_PLATFORM = (
    (
        f"^(?={_PLANNED}).*{_MOVE}",
        _by_azure(Happening.MOVED, "moved by Azure for planned maintenance"),
    ),
    (
        f"{_MOVE}.*{_UNPLANNED}",
        _by_azure(Happening.MOVED, "moved by Azure off a host that failed"),
    ),
    (_MOVE, _by_azure(Happening.MOVED, "moved by Azure")),
    (
        "host.*(crash|fail|repair)|host server reboot",
        _by_azure(Happening.HOST_FAILED, "rebooted by a failure of its host"),
    ),
    (
        f"^(?={_PLANNED}).*reboot",
        _by_azure(Happening.REBOOTED, "rebooted by Azure for planned maintenance"),
    ),
    ("remote disk", _by_azure(Happening.REBOOTED, "cut off from its disks by a fault in Azure")),
    ("reboot|restart", _by_azure(Happening.REBOOTED, "rebooted by Azure")),
)
_CUSTOMER = (
    (
        "virtualmachinerestarted|from inside|restart action.*from within",
        _by_guest(Happening.REBOOTED, "rebooted from inside"),
    ),
    (
        "stoppedinternally|guest activity|stopped by user or process",
        _by_guest(Happening.STOPPED, "shut down from inside"),
    ),
    # We never resize, and the log shows it only as an update.
    ("resiz", Meaning(Happening.REBOOTED, "resized by a user or process", Actor.PERSON)),
    # With CALLER, a note echoes a call, which may be ours, and which has entries of its own.
    ("deallocat", Meaning(Happening.STOPPED, "deallocated by a user or process")),
    ("stop", Meaning(Happening.STOPPED, "stopped by a user or process")),
    ("reboot|restart", Meaning(Happening.REBOOTED, "")),
    (_MOVE, Meaning(Happening.MOVED, "")),
    # A scale set restores a member with no call, and that too must end the stop before it.
    ("start|allocated", Meaning(Happening.STARTED, "started", Actor.UNKNOWN)),
)
_BY_CAUSE = {
    "platforminitiated": _PLATFORM,
    "userinitiated": _CUSTOMER,
    "customerinitiated": _CUSTOMER,
    "vminitiated": _CUSTOMER,
}


def meaning(words: str, cause: str) -> Meaning | None:
    words = _ADVICE.sub("", " ".join(words[:2000].lower().split()))
    for pattern, found in (*_WHOEVER, *_BY_CAUSE.get(cause.lower().replace(" ", ""), ())):
        if re.search(pattern, words):
            return found
    return None
