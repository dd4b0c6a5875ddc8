"""The pacing of one channel: what it carries, and when a message is sent or tried again.

Alerts and events gather in a digest, which becomes one message when the channel's `gather` and
`per_hour` allow. `alerts.py` decides which states are alerts, and when one is due to join the
digest. `notify/channels.py` does the sending.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from fleetwatch.config.notify import NotifySettings
from fleetwatch.model.events import INTERRUPTIONS, Entry, timestamp
from fleetwatch.model.moment import Moment
from fleetwatch.model.notifications import ALERT_EVENTS, DeliveryFailure, Digest, Mailbox, Message
from fleetwatch.util.backoff import backoff
from fleetwatch.util.text import plain

_MOST_EVENTS = 50  # that one message holds; the rest are only counted
_BURST = 3  # messages that may go at once, before `per_hour` paces them
_LONGEST_EVENT = 4000  # as JSON; a longer one loses its evidence
_LONGEST_GATHER = 4  # in multiples of `gather`, even if events keep arriving
_LONGEST_BACK_OFF = 300
_RANKS = {name: rank for rank, name in enumerate(ALERT_EVENTS) if name.startswith("attention.")}
_BAD_NEWS = (
    *("attention.*", "*failed", *INTERRUPTIONS, "machine.parked", "action.blocked"),
    *("fleet.unreachable", "fleet.empty", "fleet.storm", "fleet.silent", "fleet.job_failing"),
    *("fleet.queue_unreadable", "job.attention", "job.member_lost", "job.stalled"),
    "fleet.untagged",
)


def is_subscribed(settings: NotifySettings, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in settings.events)


def is_bad_news(entry: Entry) -> bool:
    """Whether the entry may be sent to a pager, where each message opens an incident."""
    if entry["event"] == "machine.verdict":
        return entry.get("verdict") in ("move", "reboot", "unknown")
    return any(fnmatchcase(entry["event"], pattern) for pattern in _BAD_NEWS)


def add_to_digest(mailbox: Mailbox, news: Sequence[Entry], now: float) -> Mailbox:
    """Count every new entry, but keep only the most important, so that no alert is crowded out."""
    if not news:
        return mailbox
    waiting = mailbox.waiting
    counts = Counter(waiting.counts) + Counter(entry["event"] for entry in news)
    kept = sorted([*waiting.events, *news], key=lambda entry: _rank(entry["event"]))[:_MOST_EVENTS]
    digest = Digest(
        {name: counts[name] for name in sorted(counts, key=_rank)},
        tuple(map(_bounded, kept)),
        waiting.first_at if waiting.counts else now,
        now,
    )
    return replace(mailbox, waiting=digest)


def is_digest_due(
    mailbox: Mailbox, settings: NotifySettings, now: float, *, is_final: bool
) -> bool:
    """Whether the digest should become a message. At a sweep's end (`is_final`), skip `gather`."""
    waiting, gather = mailbox.waiting, settings.gather
    is_over_rate = mailbox.paid_until > now + (_BURST - 1) * _seconds_per_message(settings)
    if mailbox.outgoing or not waiting.counts or is_over_rate:
        return False
    gathered_at = min(waiting.last_at + gather, waiting.first_at + _LONGEST_GATHER * gather)
    return is_final or now >= gathered_at


def seal_message(mailbox: Mailbox, message_id: str, fleet: str, at: Moment) -> Mailbox:
    """Turn the digest into the next message, which later events cannot change."""
    message = Message(message_id, timestamp(at.wall), fleet, mailbox.waiting)
    return replace(mailbox, waiting=Digest(), outgoing=message)


def note_delivered(mailbox: Mailbox, settings: NotifySettings, now: float) -> Mailbox:
    paid_until = max(mailbox.paid_until, now) + _seconds_per_message(settings)
    return replace(mailbox, outgoing=None, setback=None, retry_at=0, paid_until=paid_until)


def note_undelivered(mailbox: Mailbox, problem: str, retry_after: float, now: float) -> Mailbox:
    since, tries = (mailbox.setback.since, mailbox.setback.tries) if mailbox.setback else (now, 0)
    pause = max(backoff(tries, first=1, longest=_LONGEST_BACK_OFF), retry_after)
    return replace(
        mailbox, setback=DeliveryFailure(problem, since, tries + 1), retry_at=now + pause
    )


def dead_channel_message(mailbox: Mailbox, name: str, settings: NotifySettings) -> str | None:
    """The warning for a channel that has kept failing for as long as its `patience`."""
    if mailbox.setback is None or mailbox.tried_at < mailbox.setback.since + settings.patience:
        return None
    return f"notifications to {name} keep failing, and are kept for it: {mailbox.setback.problem}"


def _rank(name: str) -> int:
    """Alerts come first, in the order of their kinds."""
    return _RANKS.get(name, len(_RANKS))


def _seconds_per_message(settings: NotifySettings) -> float:
    return 3600 / settings.per_hour


def _bounded(entry: Entry) -> Entry:
    if len(json.dumps(entry)) <= _LONGEST_EVENT:
        return entry
    return {
        name: plain(value) if isinstance(value, str) else value
        for name, value in entry.items()
        if name != "evidence"
    }
