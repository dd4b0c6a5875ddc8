"""An event as one plain sentence."""

from fleetwatch.model.event import Entry
from fleetwatch.model.text import plain

_SENTENCES = {
    "action.planned": "will get a {remedy}: {reason}",
    "action.started": "is being {done}",
    "action.succeeded": "has been {done}",
    "action.failed": "could not be {done}: {reason}",
    "action.blocked": "needs a {remedy}, but will not get it now: {reason}",
    "repair.succeeded": "is repaired: {reason}",
    "repair.failed": "was not cured by its {remedy}: {reason}",
    "repair.cancelled": "no longer awaits its {remedy}: {reason}",
    "machine.verdict": "is judged {verdict}: {reason}",
    "machine.evicted": "is off: {reason}",
    "machine.stopped": "is off: {reason}",
    "machine.explained": "is off, and the cloud now says why: {reason}",
    "machine.started": "is running again; fleetwatch did not start it",
    "machine.rebooted": "has rebooted: {reason}",
    "machine.reprovisioned": "has been reprovisioned: {reason}",
    "machine.gone": "is gone: {reason}",
    "machine.left": "has left the fleet: {reason}",
    "machine.repinned": "will have its next host key pinned: {reason}",
    "fleet.unreachable": "cannot be listed: {reason}",
    "fleet.reachable": "can be listed again",
    "fleet.empty": "is empty: {reason}",
}
_DONE = {"start": "started", "stop": "stopped", "reboot": "rebooted", "redeploy": "redeployed"}


def sentence(entry: Entry) -> str:
    template = _SENTENCES[entry["event"]]
    if entry.get("evidence", {}).get("mode") == "observe":
        template = "would get a {remedy} in repair mode: {reason}"
    action = entry.get("action", "")
    done = "deallocated" if (action, entry.get("cloud")) == ("stop", "azure") else _DONE.get(action)
    subject = entry.get("machine") or f"Fleet {entry['fleet']}"
    return plain(f"{subject} {template.format(**entry, done=done)}".rstrip(".") + ".", 1000)
