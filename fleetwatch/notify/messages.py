"""The wording: an event as one sentence, and a notification as a title, a text and JSON."""

import re
import time
from typing import Any

from fleetwatch.model.events import SENTENCES, Entry, timestamp
from fleetwatch.model.health import Urgency
from fleetwatch.model.notifications import ALERT_RULES, AlertKind, Message
from fleetwatch.model.wording import remedy_word
from fleetwatch.util.text import plain, plural

_MOST_LINES = 10
_LONGEST_TEXT = 3000
# These characters make a tag, a mention or a link in Slack, Teams, Markdown or HTML. No one way of
# escaping works in all of them, so each is replaced by a harmless look-alike.
_LOOK_ALIKES = str.maketrans({"<": "\u2039", ">": "\u203a", "@": "\uff20"})
_MARKUP_JOINTS = re.compile(r"&(?=#?\w+;)|\](?=[(\[:])")
_LINKS = re.compile(r":(?=//)|(?<=\bwww)\.|(?<=\bmailto):", re.IGNORECASE)

_NOT_FIXES = ("start", "resume", "down", "park")  # remedies that only switch it on or off
_VERDICT_PHRASES = {
    "move": "needs new hardware",
    "reboot": "needs a reboot",
    "unknown": "cannot be judged",
    "warn": "has a warning",
    "healthy": "is healthy",
}
_SIGN_PHRASES = {
    "off": "went off",
    "gone": "was deleted",
    "boot": "rebooted",
    "disk": "got a new OS disk",
    "host_key": "changed its host key",
}
_PAST_PARTICIPLES = {
    "park": "switched off while parked",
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


# Events


def sentence(entry: Entry) -> str:
    """An event in plain words. It never fails: one odd event must not hold up all that follow."""
    try:
        text = _fill_template(entry)
    except (LookupError, TypeError, AttributeError):  # a newer replica may share the store
        subject = entry.get("machine") or f"Fleet {entry['fleet']}"
        reason = f": {entry['reason']}" if entry.get("reason") else ""
        text = f"{subject} logged {entry['event']}{reason}"
    return plain(text.rstrip(".") + ".", 1000)


def with_time(text: str, ts: str | None = None) -> str:
    return f"{(ts or timestamp(time.time()))[11:19]}Z  {text}"


def _fill_template(entry: Entry) -> str:
    template = SENTENCES[entry["event"]]
    is_observed = entry.get("evidence", {}).get("mode") == "observe"
    if is_observed:
        template = "would be {remedied} in repair mode: {reason}"
    # Do not add "once it is idle" to a repair that is really planned, since its wait is over.
    looks_ahead = entry["event"] == "machine.verdict" or is_observed
    if looks_ahead and entry.get("urgency") == Urgency.IDLE:
        template = template.replace(": {reason}", " once it is idle: {reason}")
    if (entry["event"], entry.get("code")) == ("machine.explained", "unknown"):
        template = "{sign}: {reason}"
    if entry["event"] == "repair.failed" and entry.get("remedy") in _NOT_FIXES:
        template = "could not be {remedied}: {reason}"
    if (entry.get("hook"), entry.get("evidence", {}).get("status")) == ("restart_if", 1):
        template = "ran a hook: {reason}, which means that no work is waiting"
    sign = _SIGN_PHRASES[entry.get("evidence", {}).get("sign", "off")]
    action = remedy_word(entry.get("action", ""), entry.get("cloud"))
    done = (
        "deallocated"
        if (action, entry.get("cloud")) == ("stop", "azure")
        else _PAST_PARTICIPLES.get(action)
    )
    subject = entry.get("machine") or f"Fleet {entry['fleet']}"
    if entry["event"].startswith("job."):
        subject = f"Job {entry['job']}"
    remedy = remedy_word(entry.get("remedy", ""), entry.get("cloud"))
    remedied = _PAST_PARTICIPLES.get(remedy)
    judged = _VERDICT_PHRASES.get(entry.get("verdict", ""))
    predicate = template.format(
        **entry, sign=sign, done=done, remedy_word=remedy, remedied=remedied, judged=judged
    )
    return f"{subject} {predicate}"


# Notifications


def message_title(message: Message) -> str:
    if message.fleet is None:
        return "fleetwatch: a test"
    state = "needs attention" if needs_attention(message) else "has news"
    return f"fleetwatch: fleet {message.fleet} {state}"


def message_text(message: Message, limit: int = _LONGEST_TEXT) -> str:
    """A summary of the counts, and then as many events as fit."""
    counts, limit = message.news.counts, min(limit, _LONGEST_TEXT)
    total = sum(counts.values())
    lines = []
    if total > 1:
        summary = ", ".join(f"{_label(name)}: {number:,}" for name, number in counts.items())
        lines.append(_cut(f"{plural(total, 'item')} ({summary}).", limit // 3))
    shown = 0
    for event in message.news.events[:_MOST_LINES]:
        line = f"{event['ts'][:10]} {event['ts'][11:16]}Z  {_without_markup(event['text'])}"
        left = limit - len(_more(total)) - sum(len(earlier) + 1 for earlier in lines) - 1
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


def needs_attention(message: Message) -> bool:
    return any(name.startswith("attention.") for name in message.news.counts)


def _without_markup(text: str) -> str:
    """Disable markup, so that text from a guest cannot make a mention, a tag or a link."""
    return _LINKS.sub(r"[\g<0>]", _MARKUP_JOINTS.sub(r"\g<0> ", text.translate(_LOOK_ALIKES)))


def _label(name: str) -> str:
    family, _, kind = name.partition(".")
    if family == "attention" and kind in ALERT_RULES:
        return ALERT_RULES[AlertKind(kind)].label
    return name


def _more(number: int) -> str:
    return f"And {number:,} more: see `fleetwatch status` and `fleetwatch events`."


def _cut(line: str, limit: int) -> str:
    return line if len(line) <= limit else f"{line[: max(limit - 3, 40)]}..."
