import pytest

from fleetwatch.model.notifications import Digest, Message
from fleetwatch.notify.messages import message_text, message_title, sentence

TS = "2030-01-02T03:04:05.000Z"


def a_message(name, number=1, text="vm0: a reason.", fleet="rack"):
    events = ({"event": name, "ts": TS, "text": text},) * min(number, 50)
    return Message("m-1", TS, fleet, Digest({name: number}, events))


@pytest.mark.parametrize(
    ("message", "title"),
    [
        (a_message("attention.parked"), "fleetwatch: fleet rack needs attention"),
        (a_message("machine.evicted"), "fleetwatch: fleet rack has news"),
        (a_message("test", fleet=None), "fleetwatch: a test"),
    ],
    ids=["an alert", "an event", "a test"],
)
def test_the_title_says_whether_a_person_is_needed(message, title):
    assert message_title(message) == title


def test_one_event_is_one_line():
    assert message_text(a_message("attention.parked")) == "2030-01-02 03:04Z  vm0: a reason."


def test_of_many_events_all_are_counted_and_ten_are_shown():
    first, *shown, last = message_text(a_message("attention.parked", 500)).splitlines()
    assert first == "500 items (parked: 500)."
    assert len(shown) == 10
    assert last.startswith("And 490 more")


def test_a_text_keeps_within_its_services_limit():
    assert len(message_text(a_message("attention.parked", 50, "x" * 900), 500)) <= 500


@pytest.mark.parametrize(
    "fields",
    [
        {"event": "job.newer"},
        {"event": "machine.gone"},
        {"event": "machine.explained", "evidence": {"sign": "newer"}},
    ],
    ids=["kind", "no-reason", "sign"],
)
def test_an_odd_event_still_makes_a_sentence(fields):
    assert sentence({"fleet": "f", "machine": "m", **fields}) == f"m logged {fields['event']}."


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (1, "m ran a hook: restart_if exited 1, which means that no work is waiting."),
        (2, "m ran a hook, which failed: restart_if exited 2."),
    ],
)
def test_an_empty_queue_is_not_called_a_failure(status, said):
    entry = {"fleet": "f", "machine": "m", "event": "hook.failed", "hook": "restart_if"}
    entry |= {"reason": f"restart_if exited {status}", "evidence": {"status": status}}
    assert sentence(entry) == said
