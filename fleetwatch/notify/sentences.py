"""An event as one plain sentence."""

import time

from fleetwatch.model.catalogue import SENTENCES
from fleetwatch.model.event import Entry, timestamp
from fleetwatch.model.health import Urgency
from fleetwatch.model.text import plain

_JUDGED = {
    "move": "needs new hardware",
    "reboot": "needs a reboot",
    "unknown": "cannot be judged",
    "warn": "has a warning",
    "healthy": "is healthy",
}
_SIGNS = {
    "off": "went off",
    "gone": "was deleted",
    "boot": "rebooted",
    "disk": "got a new OS disk",
    "host_key": "changed its host key",
}
_DONE = {
    "park": "switched off to rest",
    "resume": "started",
    "down": "stopped",
    "move": "moved",
    "start": "started",
    "stop": "stopped",
    "reboot": "rebooted",
    "redeploy": "redeployed",
    "replace": "replaced",
    "launch": "launched anew",
}


def stamped(text: str, ts: str | None = None) -> str:
    return f"{(ts or timestamp(time.time()))[11:19]}Z  {text}"


def sentence(entry: Entry) -> str:
    """It never fails: one odd event must not hold up all that follow it."""
    try:
        said = _worded(entry)
    except (LookupError, TypeError, AttributeError):  # a newer replica may share the store
        subject = entry.get("machine") or f"Fleet {entry['fleet']}"
        reason = f": {entry['reason']}" if entry.get("reason") else ""
        said = f"{subject} logged {entry['event']}{reason}"
    return plain(said.rstrip(".") + ".", 1000)


def _worded(entry: Entry) -> str:
    template = SENTENCES[entry["event"]]
    is_observed = entry.get("evidence", {}).get("mode") == "observe"
    if is_observed:
        template = "would be {remedied} in repair mode: {reason}"
    # Not of a repair that has been planned in earnest, since its wait is over.
    looks_ahead = entry["event"] == "machine.verdict" or is_observed
    if looks_ahead and entry.get("urgency") == Urgency.IDLE:
        template = template.replace(": {reason}", " once it is idle: {reason}")
    if (entry["event"], entry.get("code")) == ("machine.explained", "unknown"):
        template = "{sign}: {reason}"
    sign = _SIGNS[entry.get("evidence", {}).get("sign", "off")]
    action = entry.get("action", "")
    done = "deallocated" if (action, entry.get("cloud")) == ("stop", "azure") else _DONE.get(action)
    subject = entry.get("machine") or f"Fleet {entry['fleet']}"
    if entry["event"].startswith("job."):
        subject = f"Job {entry['job']}"
    remedied, judged = _DONE.get(entry.get("remedy", "")), _JUDGED.get(entry.get("verdict", ""))
    if entry.get("cloud") == "static" and entry.get("remedy") == "redeploy":
        done = remedied = "moved"
    predicate = template.format(**entry, sign=sign, done=done, remedied=remedied, judged=judged)
    return f"{subject} {predicate}"
