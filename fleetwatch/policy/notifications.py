"""When a matter is told, how news is bundled, and when a message is sent or tried again."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from fleetwatch.config.notify import NotifySettings
from fleetwatch.model.events import INTERRUPTIONS, Entry, timestamp
from fleetwatch.model.moment import Moment
from fleetwatch.model.notifications import ALERT_EVENTS, DeliveryFailure, Digest, Mailbox, Message
from fleetwatch.policy.alerts import alert_entry as alert_entry
from fleetwatch.policy.alerts import alerts_to_send as alerts_to_send
from fleetwatch.util.backoff import backoff
from fleetwatch.util.text import plain

MOST_EVENTS = 50
BURST = 3
_LONGEST_EVENT = 4000  # as JSON; a longer one loses its evidence
_LONGEST_GATHER = 4  # times `gather`, however steadily news comes
_LONGEST_BACK_OFF = 300
_RANKS = {name: rank for rank, name in enumerate(ALERT_EVENTS) if name.startswith("attention.")}
_BAD_NEWS = (
    *("attention.*", "*failed", *INTERRUPTIONS, "machine.parked", "action.blocked"),
    *("fleet.unreachable", "fleet.empty", "fleet.storm", "fleet.silent", "fleet.job_failing"),
    *("fleet.queue_unreadable", "job.attention", "job.member_lost"),
)


def is_subscribed(settings: NotifySettings, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in settings.events)


def is_bad_news(entry: Entry) -> bool:
    if entry["event"] == "machine.verdict":
        return entry.get("verdict") in ("move", "reboot", "unknown")
    return any(fnmatchcase(entry["event"], pattern) for pattern in _BAD_NEWS)


def add_to_digest(box: Mailbox, news: Sequence[Entry], now: float) -> Mailbox:
    """What needs a person is never crowded out by what does not."""
    if not news:
        return box
    waiting = box.waiting
    counts = Counter(waiting.counts) + Counter(entry["event"] for entry in news)
    kept = sorted([*waiting.events, *news], key=lambda entry: _rank(entry["event"]))[:MOST_EVENTS]
    bundle = Digest(
        {name: counts[name] for name in sorted(counts, key=_rank)},
        tuple(map(_bounded, kept)),
        waiting.first_at if waiting.counts else now,
        now,
    )
    return replace(box, waiting=bundle)


def is_digest_due(box: Mailbox, settings: NotifySettings, now: float, *, is_final: bool) -> bool:
    """Whether the waiting news should become a message. A sweep that ends gathers no more."""
    waiting, gather = box.waiting, settings.gather
    if box.outgoing or not waiting.counts or box.paid_until > now + (BURST - 1) * _share(settings):
        return False
    gathered_at = min(waiting.last_at + gather, waiting.first_at + _LONGEST_GATHER * gather)
    return is_final or now >= gathered_at


def seal_message(box: Mailbox, message_id: str, fleet: str, at: Moment) -> Mailbox:
    message = Message(message_id, timestamp(at.wall), fleet, box.waiting)
    return replace(box, waiting=Digest(), outgoing=message)


def note_delivered(box: Mailbox, settings: NotifySettings, now: float) -> Mailbox:
    paid_until = max(box.paid_until, now) + _share(settings)
    return replace(box, outgoing=None, setback=None, retry_at=0, paid_until=paid_until)


def note_undelivered(box: Mailbox, problem: str, retry_after: float, now: float) -> Mailbox:
    since, tries = (box.setback.since, box.setback.tries) if box.setback else (now, 0)
    pause = max(backoff(tries, first=1, longest=_LONGEST_BACK_OFF), retry_after)
    return replace(box, setback=DeliveryFailure(problem, since, tries + 1), retry_at=now + pause)


def dead_channel_message(box: Mailbox, name: str, settings: NotifySettings) -> str | None:
    """What to say of a channel whose tries have failed for as long as its patience."""
    if box.setback is None or box.tried_at < box.setback.since + settings.patience:
        return None
    return f"notifications to {name} keep failing, and are kept for it: {box.setback.problem}"


def _rank(name: str) -> int:
    return _RANKS.get(name, len(_RANKS))


def _share(settings: NotifySettings) -> float:
    return 3600 / settings.per_hour


def _bounded(entry: Entry) -> Entry:
    if len(json.dumps(entry)) <= _LONGEST_EVENT:
        return entry
    return {
        name: plain(value) if isinstance(value, str) else value
        for name, value in entry.items()
        if name != "evidence"
    }
