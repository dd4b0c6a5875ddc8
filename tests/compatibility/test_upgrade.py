"""Today's code takes over a state that a release was killed on, in either store."""

import json
import signal

import pytest
from pydantic import TypeAdapter

from tests.compatibility import state, stored
from tests.compatibility.night import Night, Webhook
from tests.jobs.processes import is_alive
from tests.support.waiting import until

RECORDS = """
    SELECT 'table/machines', record FROM machines UNION ALL
    SELECT 'table/fleets', record FROM fleets UNION ALL
    SELECT 'table/holds', record FROM holds UNION ALL
    SELECT 'table/orders', record FROM orders UNION ALL
    SELECT 'table/replicas', offer FROM replicas UNION ALL
    SELECT CASE is_history WHEN 1 THEN 'history/' ELSE 'folder/' END || folder, record FROM papers
"""
HOST_KEYS = "SELECT machine_id, public_key FROM host_keys"


@pytest.fixture(params=["sqlite", "postgres"])
async def night(request, lab, fleetwatch):
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    async with Webhook().served() as webhook:
        yield Night(lab, fleetwatch, webhook, url)


def leaves(value, path=()):
    """With their paths, but not their positions: a set is stored in any order."""
    if isinstance(value, dict):
        return {leaf for key, member in value.items() for leaf in leaves(member, (*path, key))}
    if isinstance(value, list):
        return {leaf for item in value for leaf in leaves(item, path)}
    return {(path, value)}


async def test_each_record_opens_whole(release, night):
    await state.restore(night, release)
    records = state.select(night, RECORDS)
    adapters = {place: TypeAdapter(stored.places()[place]) for place, _ in records}
    for place, text in records:
        rewritten = adapters[place].dump_python(adapters[place].validate_json(text), mode="json")
        assert leaves(json.loads(text)) - leaves(rewritten) == set(), place
    assert adapters.keys() >= {
        *("table/machines", "table/fleets", "table/holds", "table/orders"),
        *("folder/job", "folder/mailbox", "folder/vacancy", "history/generation"),
    }


async def test_its_events_still_tell_what_happened(release, night, fleetwatch):
    await state.restore(night, release)
    total = (await fleetwatch("report", "--json")).json["total"]
    happened = {"evictions": 2, "reboots": 2, "faults": 3, "repairs": 4, "repairs_failed": 3}
    assert {key: total[key] for key in happened} == happened
    causes = (await fleetwatch("why", "rebooted", "--offline", "--json")).json["causes"]
    assert [(cause["what"], cause["by"]) for cause in causes] == [("rebooted", "platform")]


async def test_the_night_is_carried_on(release, night, lab, fleetwatch):
    facts = await state.restore(night, release)
    keepers = [state.relaunch(night, name, launch) for name, launch in facts["launches"].items()]
    await until(lambda: all(map(night.job_pid, state.MEMBERS)))
    job_pids = list(map(night.job_pid, state.MEMBERS))
    past, host_keys = fleetwatch.events, state.select(night, HOST_KEYS)
    night.webhook.accepts = True

    daemon = await fleetwatch.daemon()
    await fleetwatch.logs("repair.succeeded", machine="moving")
    await fleetwatch.logs("order.done", machine="ordered")
    await fleetwatch.logs("action.succeeded", action="launch")
    await until(lambda: night.webhook.messages, within=60)

    calls = {(call.name, call.machine) for call in lab.actions if call.cloud == "azure"}
    assert calls == {("start", "moving"), ("deallocate", "ordered")}  # held and parked are let be
    assert len(lab.ec2.launched) == 1
    assert [message["id"] for message in night.webhook.messages] == [facts["unsent"]]
    assert set(host_keys) <= set(state.select(night, HOST_KEYS))

    assert list(filter(is_alive, job_pids)) == job_pids
    assert (await fleetwatch("job", "stop", "llm")).code == 0
    assert list(filter(is_alive, job_pids)) == []
    await until(lambda: all(keeper.poll() is not None for keeper in keepers))

    assert (await daemon.end(signal.SIGTERM)).code == 0
    events = fleetwatch.events
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    news = {event["event"] for event in events[len(past) :]}
    assert not news & {"machine.rebooted", "machine.reprovisioned", "job.started"}
