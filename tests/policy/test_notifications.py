"""The rules of docs/notifications.md, "When many things happen at once" and "Delivery"."""

from dataclasses import replace

from fleetwatch.config.notify import NotifySettings
from fleetwatch.model.moment import Moment
from fleetwatch.model.notifications import DeliveryFailure, Mailbox
from fleetwatch.policy import notifications
from tests.policy.builders import HOUR, MINUTE, NOW
from tests.policy.tables import table

CHANNEL = NotifySettings(url_env="URL")
EMPTY = Mailbox(0)


def news(name="attention.parked", number=1):
    return [{"event": name, "text": name}] * number


def with_news(*seconds_ago, mailbox=EMPTY):
    for ago in seconds_ago:
        mailbox = notifications.add_to_digest(mailbox, news(), NOW - ago)
    return mailbox


def after_messages(number, ago=0):
    mailbox = EMPTY
    for _ in range(number):
        mailbox = notifications.note_delivered(mailbox, CHANNEL, NOW - ago)
    return mailbox


OUTGOING = notifications.seal_message(with_news(HOUR), "m-1", "tiles", Moment(NOW, NOW))


@table(
    "mailbox, is_final, due",
    {
        "not with nothing to say": (EMPTY, True, False),
        "not while news gathers": (with_news(29), False, False),
        "once `gather` passes with none": (with_news(30), False, True),
        "more news puts it off": (with_news(119, 1), False, False),
        "for four times `gather` at most": (with_news(120, 1), False, True),
        "a sweep's end does not wait": (with_news(0), True, True),
        "three may go in a burst": (with_news(60, mailbox=after_messages(2)), False, True),
        "a fourth may not, even at a sweep's end": (
            with_news(60, mailbox=after_messages(3)),
            True,
            False,
        ),
        "until its share of the hour has passed": (
            with_news(60, mailbox=after_messages(3, 15 * MINUTE)),
            False,
            True,
        ),
        "not ahead of an undelivered message": (with_news(60, mailbox=OUTGOING), True, False),
    },
)
def test_when_a_digest_becomes_a_message(mailbox, is_final, due):
    assert notifications.is_digest_due(mailbox, CHANNEL, NOW, is_final=is_final) is due


def test_a_digest_counts_everything_and_keeps_the_fifty_most_pressing():
    flood = news("machine.evicted", 200) + news("attention.stuck") + news("attention.owed")
    digest = notifications.add_to_digest(EMPTY, flood, NOW).waiting
    assert digest.counts == {"attention.owed": 1, "attention.stuck": 1, "machine.evicted": 200}
    assert [entry["event"] for entry in digest.events[:2]] == ["attention.owed", "attention.stuck"]
    assert len(digest.events) == 50


@table("length, kept", {"short evidence is kept": (10, True), "very long is not": (100_000, False)})
def test_an_event_in_a_digest_is_bounded(length, kept):
    entry = {"event": "hook.failed", "evidence": {"output": "x" * length}}
    (stored,) = notifications.add_to_digest(EMPTY, [entry], NOW).waiting.events
    assert ("evidence" in stored) is kept


def test_later_news_does_not_change_a_sealed_message():
    assert with_news(0, mailbox=OUTGOING).outgoing == OUTGOING.outgoing


@table(
    "failures, retry_after, pause",
    {
        "first after 1 s": (1, 0, 1),
        "doubling": (4, 0, 8),
        "to 5 minutes": (30, 0, 5 * MINUTE),
        "Retry-After is obeyed": (1, 900, 900),
    },
)
def test_when_a_failed_message_is_tried_again(failures, retry_after, pause):
    mailbox = OUTGOING
    for _ in range(failures):
        mailbox = notifications.note_undelivered(mailbox, "it answered 500", retry_after, NOW)
    assert mailbox.retry_at == NOW + pause
    assert mailbox.outgoing == OUTGOING.outgoing


def failing_for(seconds):
    return replace(OUTGOING, tried_at=NOW, setback=DeliveryFailure("500", NOW - seconds, 5))


@table(
    "mailbox, dead",
    {
        "not one that works": (OUTGOING, False),
        "not within `patience`": (failing_for(10 * MINUTE - 1), False),
        "after it": (failing_for(10 * MINUTE), True),
        "not once a message arrives": (
            notifications.note_delivered(failing_for(HOUR), CHANNEL, NOW),
            False,
        ),
    },
)
def test_when_a_channel_is_dead(mailbox, dead):
    assert (notifications.dead_channel_message(mailbox, "hook", CHANNEL) is not None) is dead


@table(
    "keys, event, carried",
    {
        "alerts by default": ({}, "attention.owed", True),
        "and no events": ({}, "machine.evicted", False),
        "and no resolutions": ({}, "resolved.owed", False),
        "a pattern widens it": ({"events": ["machine.*"]}, "machine.evicted", True),
    },
)
def test_what_a_channel_carries(keys, event, carried):
    assert notifications.is_subscribed(NotifySettings(url_env="URL", **keys), event) is carried


@table(
    "entry, bad",
    {
        "an alert": ({"event": "attention.owed"}, True),
        "a failure": ({"event": "repair.failed"}, True),
        "an interruption": ({"event": "machine.evicted"}, True),
        "a fault": ({"event": "machine.verdict", "verdict": "move"}, True),
        "not a warning": ({"event": "machine.verdict", "verdict": "warn"}, False),
        "not a success": ({"event": "repair.succeeded"}, False),
        "not a resolution": ({"event": "resolved.owed"}, False),
    },
)
def test_what_a_pager_may_get(entry, bad):
    assert notifications.is_bad_news(entry) is bad
