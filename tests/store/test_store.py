"""What both databases must do alike."""

import asyncio
import json
from dataclasses import replace

import pytest

from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.events import Event
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord, Parking
from fleetwatch.model.moment import Moment
from fleetwatch.model.orders import Hold, Order, OrderKind
from fleetwatch.notify.event_log import EventLog
from fleetwatch.store.database import LeaseHeld, LeaseHolder, LeaseLost

MACHINE = Machine("id", "a", "ec2", "id", Power.RUNNING)
AT = Moment(0, 0)
DAY = 86400


async def test_one_holder_per_fleet(store_at, store_url):
    first, second = await store_at(store_url), await store_at(store_url)
    lease = await first.acquire("tiles", "the first")
    await second.acquire("train", "the second")
    with pytest.raises(LeaseHeld, match="the first"):
        await second.acquire("tiles", "the second")
    assert (await second.holders())["tiles"] == LeaseHolder("the first", alive=True)
    await first.release(lease)
    assert (await second.holders())["tiles"] == LeaseHolder("the first", alive=False)
    with pytest.raises(LeaseLost):
        await first.commit(lease, AT, events=[Event("x", "tiles")])
    assert (await second.acquire("tiles", "the second")).token == lease.token + 1


async def test_a_race_for_a_fleet_has_one_winner(store_at, store_url):
    stores = await asyncio.gather(*(store_at(store_url) for _ in range(5)))  # they migrate together
    tries = (store.acquire("tiles", f"number {n}") for n, store in enumerate(stores))
    ends = await asyncio.gather(*tries, return_exceptions=True)
    assert sorted(type(end).__name__ for end in ends) == ["Lease", *["LeaseHeld"] * 4]


async def test_a_race_for_a_machine_has_one_winner(store_at, store_url):
    stores = [await store_at(store_url) for _ in range(5)]
    leases = [await store.acquire(f"fleet {n}", f"number {n}") for n, store in enumerate(stores)]
    claims = (
        store.claim(lease, [MachineRecord(lease.fleet, MACHINE)], AT)
        for store, lease in zip(stores, leases, strict=True)
    )
    assert sorted(map(len, await asyncio.gather(*claims))) == [0, 0, 0, 0, 1]


async def test_a_failed_transaction_leaves_no_record_and_no_gap(store_at, store_url):
    store = await store_at(store_url)
    lease = await store.acquire("tiles", "me")
    unstorable = Event("x", "tiles", evidence={"not json": object()})
    with pytest.raises(TypeError):
        await store.commit(lease, AT, [MachineRecord("tiles", MACHINE)], [unstorable])
    assert (await store.load("tiles"))[1] == []
    assert await store.commit(lease, AT, events=[Event("x", "tiles")]) == [
        {"seq": 1, "ts": "1970-01-01T00:00:00.000Z", "event": "x", "fleet": "tiles"}
    ]


async def test_a_machine_passes_to_another_fleet_only_when_its_own_has_let_go(store_at, store_url):
    first, second = await store_at(store_url), await store_at(store_url)
    old, new = await first.acquire("old", "me"), await second.acquire("new", "you")
    parked = MachineRecord("old", MACHINE, boot_id="kept", parking=Parking(0, off=True))
    await first.commit(old, AT, [parked])
    assert await second.claim(new, [MachineRecord("new", MACHINE)], AT) == []
    assert await second.abandoned_records(["new"]) == []
    await first.release(old)
    assert await second.abandoned_records(["new"]) == [parked]
    assert await second.claim(new, [MachineRecord("new", MACHINE)], AT) == [parked]


async def test_a_follower_misses_nothing_while_others_write(store_at, store_url):
    async def write(fleet):
        store = await store_at(store_url)
        lease = await store.acquire(fleet, fleet)
        for _ in range(25):
            await store.commit(lease, AT, events=[Event("x", fleet)] * 2)

    follower, seen = await store_at(store_url), [0]
    writers = asyncio.gather(*map(write, "abcd"))
    while seen[-1] < 200 and not (writers.done() and writers.exception()):
        seen += [entry["seq"] for entry in await follower.events_after(seen[-1])]
    await writers
    assert seen == list(range(201))


async def test_half_a_character_from_a_cloud_halts_nothing(store_at, store_url):
    store, odd = await store_at(store_url), json.loads('"a\\ud83d"')
    lease = await store.acquire("tiles", "me")
    record = MachineRecord("tiles", replace(MACHINE, name=odd, tags={"note": odd}))
    await store.claim(lease, [record], AT)
    await store.commit(lease, AT, [record], [Event("x", "tiles", odd, reason=odd)])
    (stored,) = (await store.load("tiles"))[1]
    assert stored.machine == replace(MACHINE, name="a?", tags={"note": "a?"})
    assert len(await store.events_after(0)) == 1


async def test_awkward_text_and_many_machines_come_back_whole(store_at, store_url):
    store, text = await store_at(store_url), "100% '; --?\\ %s \u00e9\U0001f600"
    lease = await store.acquire("tiles", text)
    machines = [replace(MACHINE, id=f"{text}{n}", name=f"{text}\0") for n in range(450)]
    records = [MachineRecord("tiles", machine) for machine in machines]
    notes = DocumentKind("notes", str)
    assert await store.claim(lease, records, AT) == records
    await store.commit(lease, AT, bad_cards=[text], writes=[notes.put(text, text)])
    for key in (text, "the first pin stays"):
        await store.pin_host_key(text, key)

    assert {record.machine.id: record for record in (await store.load("tiles"))[1]} == {
        record.machine.id: record for record in records
    }
    assert await store.documents("tiles", notes) == {text: text}
    assert await store.bad_cards([text, "other"], -1) == {text}
    assert await store.host_key(text) == text


async def test_people_reach_a_fleet_from_other_processes(store_at, store_url):
    daemon, *people = [await store_at(store_url) for _ in range(4)]
    hold, order = Hold("tiles", "id", "ann", "", None), Order(OrderKind.UP, "bob", 0)
    await asyncio.gather(*(person.inbox.hold([hold], [], AT) for person in people))
    await people[0].inbox.give(order, [("tiles", None), ("train", None)], [], AT)
    await daemon.inbox.wait_for_change()
    snapshot = await daemon.inbox.snapshot("tiles")
    assert snapshot.holds == (hold,)
    assert [pending.order for pending in snapshot.pending_orders] == [order]


async def test_pruning_waits_for_every_log_but_a_retired_one(store_at, store_url, tmp_path):
    store = await store_at(store_url)
    lease = await store.acquire("tiles", "me")
    prompt, slow = (EventLog(tmp_path / name, store, name) for name in ("prompt", "slow"))

    async def kept_after_pruning(before):
        await prompt.catch_up()
        await store.prune(before, 0)
        return [entry["seq"] for entry in await store.events_after(0)]

    await store.commit(lease, AT, events=[Event("x", "tiles")] * 2)
    await slow.catch_up()
    await store.commit(lease, AT, events=[Event("x", "tiles")] * 2)
    assert await kept_after_pruning(DAY) == [3, 4]

    (tmp_path / "slow").unlink()  # as logrotate does
    await slow.catch_up()
    assert [json.loads(line)["seq"] for line in (tmp_path / "slow").read_text().splitlines()] == [
        3,
        4,
    ]
    await store.commit(lease, AT, events=[Event("x", "tiles")])
    await store.commit(lease, Moment(50 * DAY, 0), events=[Event("x", "tiles")])
    assert await kept_after_pruning(29 * DAY) == [5, 6]
    assert await kept_after_pruning(31 * DAY) == [6]
