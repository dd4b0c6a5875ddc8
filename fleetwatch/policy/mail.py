"""When a matter is told, how news is bundled, and when a message is sent or tried again."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from fleetwatch.config.notify import Notify
from fleetwatch.model.attention import NAMES, TERMS, Kind, Matter
from fleetwatch.model.event import INTERRUPTIONS, Entry, timestamp
from fleetwatch.model.mailbox import Bundle, Case, Mailbox, Message, Setback
from fleetwatch.model.moment import Moment
from fleetwatch.model.text import plain, span
from fleetwatch.util.backoff import backoff
from fleetwatch.util.redaction import redact_with

MOST_EVENTS = 50
BURST = 3
_LONGEST_EVENT = 4000  # as JSON; a longer one loses its evidence
_LONGEST_GATHER = 4  # times `gather`, however steadily news comes
_LONGEST_BACK_OFF = 300
_RANKS = {name: rank for rank, name in enumerate(NAMES) if name.startswith("attention.")}
_BAD_NEWS = (
    *("attention.*", "*failed", *INTERRUPTIONS, "machine.parked", "action.blocked"),
    *("fleet.unreachable", "fleet.empty", "fleet.storm", "fleet.silent", "fleet.job_failing"),
    *("fleet.queue_unreadable", "job.attention", "job.member_lost"),
)


def wants(settings: Notify, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in settings.events)


def is_bad_news(entry: Entry) -> bool:
    if entry["event"] == "machine.verdict":
        return entry.get("verdict") in ("move", "reboot", "unknown")
    return any(fnmatchcase(entry["event"], pattern) for pattern in _BAD_NEWS)


def reviewed(
    box: Mailbox,
    matters: Iterable[Matter],
    settings: Notify,
    fleet: str,
    at: Moment,
    secrets: Collection[str],
    *,
    whole: bool,
) -> tuple[Mailbox, list[Entry]]:
    """Time each matter, and return the news. Only a `whole` view can show that one has ended."""
    now, cases, news = at.steady, dict(box.cases), []
    present = {matter.key: matter for matter in matters}
    for key, matter in present.items():
        case = cases.get(key) or Case(matter.subject, now)
        cases[key] = case if case.cleared_at is None else replace(case, cleared_at=None)
    for matter in _ripe(present.values(), cases, settings, now):
        case = cases[matter.key] = replace(cases[matter.key], told=True)
        news.append(notice(matter, fleet, at, case.since, secrets))
    for key in sorted(cases.keys() - present.keys()) if whole else ():
        case = cases.pop(key)
        # One that was told is remembered for a while, so that flapping does not tell it again.
        cleared_at = now if case.cleared_at is None else case.cleared_at
        if case.told and now < cleared_at + settings.patience:
            cases[key] = replace(case, cleared_at=cleared_at)
        elif case.told and (kind := key.partition("/")[0]) in TERMS:
            text = f'{case.subject}: "{TERMS[Kind(kind)].label}" no longer applies.'
            ts = timestamp(at.to_wall(cleared_at))
            news.append(
                {"event": f"resolved.{kind}", "ts": ts, "fleet": fleet, "text": plain(text)}
            )
    return replace(box, cases=cases), news


def notice(matter: Matter, fleet: str, at: Moment, since: float, secrets: Collection[str]) -> Entry:
    reason, age = plain(redact_with(secrets, matter.reason), 600), at.steady - since
    lasted = f" (for {span(age)})" if age >= 60 else ""
    fields = {
        "machine": matter.machine_id and matter.subject,
        "machine_id": matter.machine_id,
        "job": matter.job,
    }
    return {
        "event": f"attention.{matter.kind}",
        "ts": timestamp(at.wall),
        "fleet": fleet,
        **{name: value for name, value in fields.items() if value},
        "since": timestamp(at.to_wall(since)),
        "reason": reason,
        "text": f"{plain(matter.subject, 200)}: {reason.rstrip('.')}{lasted}.",
    }


def with_news(box: Mailbox, news: Sequence[Entry], now: float) -> Mailbox:
    """What needs a person is never crowded out by what does not."""
    if not news:
        return box
    waiting = box.waiting
    counts = Counter(waiting.counts) + Counter(entry["event"] for entry in news)
    kept = sorted([*waiting.events, *news], key=lambda entry: _rank(entry["event"]))[:MOST_EVENTS]
    bundle = Bundle(
        {name: counts[name] for name in sorted(counts, key=_rank)},
        tuple(map(_bounded, kept)),
        waiting.first_at if waiting.counts else now,
        now,
    )
    return replace(box, waiting=bundle)


def is_ready(box: Mailbox, settings: Notify, now: float, *, last_call: bool) -> bool:
    """Whether the waiting news should become a message. A sweep that ends gathers no more."""
    waiting, gather = box.waiting, settings.gather
    if box.outgoing or not waiting.counts or box.paid_until > now + (BURST - 1) * _share(settings):
        return False
    gathered_at = min(waiting.last_at + gather, waiting.first_at + _LONGEST_GATHER * gather)
    return last_call or now >= gathered_at


def sealed(box: Mailbox, message_id: str, fleet: str, at: Moment) -> Mailbox:
    message = Message(message_id, timestamp(at.wall), fleet, box.waiting)
    return replace(box, waiting=Bundle(), outgoing=message)


def delivered(box: Mailbox, settings: Notify, now: float) -> Mailbox:
    paid_until = max(box.paid_until, now) + _share(settings)
    return replace(box, outgoing=None, setback=None, retry_at=0, paid_until=paid_until)


def undelivered(box: Mailbox, problem: str, retry_after: float, now: float) -> Mailbox:
    since, tries = (box.setback.since, box.setback.tries) if box.setback else (now, 0)
    pause = max(backoff(tries, first=1, longest=_LONGEST_BACK_OFF), retry_after)
    return replace(box, setback=Setback(problem, since, tries + 1), retry_at=now + pause)


def obituary(box: Mailbox, name: str, settings: Notify) -> str | None:
    """What to say of a channel whose tries have failed for as long as its patience."""
    if box.setback is None or box.tried_at < box.setback.since + settings.patience:
        return None
    return f"notifications to {name} keep failing, and are kept for it: {box.setback.problem}"


def _ripe(
    matters: Iterable[Matter], cases: dict[str, Case], settings: Notify, now: float
) -> list[Matter]:
    """Once one has lasted, its kind need only have lasted half as long: a crowd is told as one."""
    untold = [
        (matter, now - cases[matter.key].since, TERMS[matter.kind].wait * settings.patience)
        for matter in matters
        if not cases[matter.key].told
        and not (matter.part_of and wants(settings, f"attention.{matter.part_of}"))
    ]
    kinds = {matter.kind for matter, age, wait in untold if age >= wait}
    return [matter for matter, age, wait in untold if matter.kind in kinds and age >= wait / 2]


def _rank(name: str) -> int:
    return _RANKS.get(name, len(_RANKS))


def _share(settings: Notify) -> float:
    return 3600 / settings.per_hour


def _bounded(entry: Entry) -> Entry:
    if len(json.dumps(entry)) <= _LONGEST_EVENT:
        return entry
    return {
        name: plain(value) if isinstance(value, str) else value
        for name, value in entry.items()
        if name != "evidence"
    }
