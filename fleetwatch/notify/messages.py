"""A message as a person reads it, and as a program does."""

import re
import time
from typing import Any

from fleetwatch.model.events import SENTENCES, Entry, timestamp
from fleetwatch.model.health import Urgency
from fleetwatch.model.notifications import ALERT_RULES, AlertKind, Message
from fleetwatch.util.text import plain, plural

# PART message

_MOST_LINES = 10
_ROOM = 3000
# What makes a tag, a mention or a link in Slack, Teams, Markdown or HTML. An escape would suit
# one of them and show in the others, so each gets a harmless double.
_DOUBLES = str.maketrans({"<": "\u2039", ">": "\u203a", "@": "\uff20"})
_JOINTS = re.compile(r"&(?=#?\w+;)|\](?=[(\[:])")
_LINKS = re.compile(r":(?=//)|(?<=\bwww)\.|(?<=\bmailto):", re.IGNORECASE)


def defused(text: str) -> str:
    return _LINKS.sub(r"[\g<0>]", _JOINTS.sub(r"\g<0> ", text.translate(_DOUBLES)))


def needs_attention(message: Message) -> bool:
    return any(name.startswith("attention.") for name in message.news.counts)


def message_title(message: Message) -> str:
    if message.fleet is None:
        return "fleetwatch: a test"
    state = "needs attention" if needs_attention(message) else "has news"
    return f"fleetwatch: fleet {message.fleet} {state}"


def message_text(message: Message, room: int = _ROOM) -> str:
    """All that fits, after a tally of all that there is."""
    counts, room = message.news.counts, min(room, _ROOM)
    total = sum(counts.values())
    lines = []
    if total > 1:
        tally = ", ".join(f"{_label(name)}: {number:,}" for name, number in counts.items())
        lines.append(_cut(f"{plural(total, 'item')} ({tally}).", room // 3))
    shown = 0
    for event in message.news.events[:_MOST_LINES]:
        line = f"{event['ts'][:10]} {event['ts'][11:16]}Z  {defused(event['text'])}"
        left = room - len(_more(total)) - sum(len(each) + 1 for each in lines) - 1
        if shown and len(line) > left:
            break
        lines.append(_cut(line, left))
        shown += 1
    if shown < total:
        lines.append(_more(total - shown))
    return "\n".join(lines)


def webhook_body(message: Message) -> dict[str, Any]:
    """What a webhook gets. It is public: fields may be added, and none may change."""
    news = message.news
    return {
        "id": message.id,
        "ts": message.ts,
        "fleet": message.fleet,
        "needs_attention": needs_attention(message),
        "title": message_title(message),
        "text": f"{message_title(message)}\n{message_text(message)}",
        "counts": dict(news.counts),
        "events": list(news.events),
        "omitted": sum(news.counts.values()) - len(news.events),
    }


def _label(name: str) -> str:
    course, _, kind = name.partition(".")
    return (
        ALERT_RULES[AlertKind(kind)].label
        if course == "attention" and kind in ALERT_RULES
        else name
    )


def _more(number: int) -> str:
    return f"And {number:,} more: see `fleetwatch status` and `fleetwatch events`."


def _cut(line: str, room: int) -> str:
    return line if len(line) <= room else f"{line[: max(room - 3, 40)]}..."


# PART sentences
# An event as one plain sentence.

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


def with_time(text: str, ts: str | None = None) -> str:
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
