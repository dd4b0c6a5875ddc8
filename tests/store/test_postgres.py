"""What can go wrong between a replica and its database."""

import asyncio
import sys
import threading
import time
from dataclasses import replace

import pytest

from fleetwatch.clouds import load_config
from fleetwatch.config.source import ConfigError
from fleetwatch.model.events import Event
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.repair import CallState, Need, Remedy, Repair, RepairStep
from fleetwatch.model.replicas import HostIdentity, ReplicaOffer
from fleetwatch.notify.event_log import EventLog
from fleetwatch.store import tables
from fleetwatch.store.clock import since_boot
from fleetwatch.store.database import LeaseHeld, LeaseLost, StoreError, StoreUnreachable
from fleetwatch.store.postgres.clock import SharedClock
from fleetwatch.store.store import Store
from tests.support.postgres import WRITTEN, free_port, query, served
from tests.support.waiting import until

AT = Moment(0, 0)
EVENT = Event("x", "tiles")
MACHINE = Machine("id", "a", "ec2", "id", Power.RUNNING)


async def taken(store, name, fleet="tiles"):
    async def attempt():
        try:
            return await store.acquire(fleet, name)
        except (LeaseHeld, StoreUnreachable):
            return None

    return await until(attempt)


async def test_a_holder_that_is_cut_off_stops_before_the_next_one_starts(
    store_at, postgres_url, wire
):
    first = await store_at(wire.carrying(postgres_url), lease="2s")
    second = await store_at(postgres_url)
    stale = await taken(first, "the first")
    await first.pin_host_key("id", "so that its connection is open")
    wire.is_black_hole = True
    hanging = asyncio.create_task(first.commit(stale, AT, events=[EVENT]))

    lease = await taken(second, "the second")
    assert not stale.is_valid
    assert lease.takeover_reason == "the second took it from the first, whose lease ran out"
    with pytest.raises((StoreUnreachable, LeaseLost)):
        await asyncio.wait_for(hanging, 20)

    wire.is_black_hole = False
    await taken(first, "the first", fleet="train")
    stale.has_ended, stale.is_unexpired = False, lambda: True  # as if its own clock had stood still
    with pytest.raises(LeaseLost):
        await first.commit(stale, AT, events=[EVENT])
    assert await second.last_seq() == 0


async def test_a_commit_whose_answer_is_lost_ends_the_lease(store_at, postgres_url, wire):
    store = await store_at(f"{wire.carrying(postgres_url)}?sslmode=disable")
    lease = await store.acquire("tiles", "me")
    wire.cut_after = b"FOR SHARE"  # before the commit, so it is simply made again
    await store.commit(lease, AT, events=[EVENT])
    wire.cut_after = b"INSERT INTO events"
    with pytest.raises(LeaseLost):
        await store.commit(lease, AT, events=[EVENT])
    assert not lease.is_valid
    assert await store.last_seq() == 2
    await store.release(lease)
    assert (await store.acquire("tiles", "me")).token == lease.token + 1


async def test_a_writer_that_freezes_blocks_nobody_for_long(database_at, store_at, postgres_url):
    frozen, other = await database_at(postgres_url, lease="3s"), await store_at(postgres_url)
    has_locked, thawed = threading.Event(), threading.Event()

    def work(db):
        tables.append_events(db, [Event("frozen", "tiles")], AT)
        has_locked.set()
        thawed.wait(60)

    freezing = asyncio.create_task(frozen.run(work))
    await until(has_locked.is_set)
    (entry,) = await other.commit(await other.acquire("train", "other"), AT, events=[EVENT])
    thawed.set()
    await asyncio.gather(freezing, return_exceptions=True)
    assert entry["seq"] == 1


async def test_renewals_go_on_through_a_busy_loop_and_a_long_write(database_at, postgres_url):
    database = await database_at(postgres_url, lease="3s")
    lease = await taken(Store(database), "me")

    def work(db):
        assert database.leases.is_current(db, lease)
        db.execute("SELECT pg_sleep(3.5)")

    writing = asyncio.create_task(database.run(work))
    await asyncio.sleep(0)
    time.sleep(3.5)
    await writing
    assert lease.is_valid


async def test_a_fleet_between_daemons_is_not_for_others(store_at, postgres_url):
    giver, taker, sweep = [await store_at(postgres_url) for _ in range(3)]
    await giver.leases.join(ReplicaOffer("giver", frozenset({"tiles"})))
    lease = await giver.acquire("tiles", "giver")
    await giver.commit(lease, AT, [MachineRecord("tiles", MACHINE)])
    membership = await taker.leases.join(ReplicaOffer("taker", frozenset({"tiles"})))
    await giver.leases.leave()

    with pytest.raises(LeaseHeld, match="taker"):
        await sweep.acquire("tiles", "sweep")
    other = await sweep.acquire("other", "sweep")
    assert await sweep.claim(other, [MachineRecord("other", MACHINE)], AT) == []
    assert len(membership.replicas) == 2
    assert (await taker.acquire("tiles", "taker")).takeover_reason is None


@pytest.mark.parametrize("remedy", [Remedy.MOVE, Remedy.DOWN])
async def test_two_replicas_cannot_stop_each_others_machines(store_at, postgres_url, remedy):
    stores, leases = {name: await store_at(postgres_url) for name in "ab"}, {}
    for name, store in stores.items():
        await store.leases.join(
            ReplicaOffer(name, frozenset("ab"), HostIdentity(f"boot of {name}"))
        )
        leases[name] = await store.acquire(name, name)

    def stop(by, victim, step=RepairStep.STOP):
        boot, machine = f"boot of {victim}", replace(MACHINE, id=victim)
        repair = Repair(Need(remedy, "", ""), 0, boot, (), step, 0, call=CallState.SENT, tries=1)
        return stores[by].commit(
            leases[by], AT, [MachineRecord(by, machine, boot_id=boot, repair=repair)]
        )

    ends = await asyncio.gather(stop("a", "b"), stop("b", "a"), return_exceptions=True)
    (refusal,) = [end for end in ends if isinstance(end, StoreError)]
    assert "another replica runs on it" in str(refusal)
    loser, winner = "ab" if ends[0] is refusal else "ba"
    await stop(loser, "a bystander")
    await stop(winner, loser, RepairStep.VERIFY)
    await stop(loser, winner)


async def test_a_database_that_cannot_hold_all_text_is_refused(store_at, postgres):
    query(postgres.url("postgres"), "CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(StoreError, match="--encoding UTF8"):
        await store_at(postgres.url("latin"))


def test_no_two_readings_of_the_clock_are_the_same_even_after_it_is_set_back():
    clock = SharedClock()
    clock.correct(2e9, since_boot())
    first = clock().steady
    clock.correct(2e9 - 60, since_boot())
    assert first < clock().steady < clock().steady


async def test_all_hosts_read_one_clock_which_never_goes_back(database_at, postgres_url):
    await database_at(postgres_url)
    query(postgres_url, "UPDATE clocks SET origin = 1e6")
    first = await database_at(postgres_url, lease="2s")
    now = await first.clock()
    assert now().steady == pytest.approx(time.time() + 1e6, abs=5)

    await taken(Store(first), "me")
    query(postgres_url, "UPDATE clocks SET origin = 0")  # as when the server's clock is set back
    await until(lambda: query(postgres_url, "SELECT 1 FROM clocks WHERE origin > 1e6 - 5"))
    later = await (await database_at(postgres_url)).clock()
    assert later().steady == pytest.approx(now().steady, abs=5)


async def test_a_strangers_log_makes_no_gap_in_the_events(store_at, postgres_url, tmp_path):
    store = await store_at(postgres_url)
    await store.commit(await store.acquire("tiles", "me"), AT, events=[EVENT])
    (tmp_path / "log").write_text('{"seq": 41}\n')
    with pytest.raises(StoreError, match="another state's events"):
        await EventLog(tmp_path / "log", store, "mine").catch_up()
    assert await store.last_seq() == 1


async def test_a_newer_database_is_refused(store_at, postgres_url):
    await store_at(postgres_url)
    query(postgres_url, "UPDATE counters SET value = 99 WHERE name = 'schema'")
    with pytest.raises(StoreError, match="newer fleetwatch"):
        await store_at(postgres_url)


@pytest.mark.parametrize(
    ("old", "new", "kind", "hint"),
    [
        (WRITTEN, "hunter2-wrong", StoreError, "PGPASSWORD"),
        ("/fleets", "/missing", StoreError, "Create it"),
        ("127.0.0.1", "127.0.0.2", StoreUnreachable, "Connection refused. Check that it is up"),
        ("", "?sslmode=require", StoreError, "Check sslmode"),
        ("", "?sslmoed=require", StoreError, "Correct `store`"),
        ("", f"?sslmode={WRITTEN}", StoreError, "Correct `store`"),
        ("", "?connect_timeout=soon", StoreError, "Correct `store`"),
    ],
)
async def test_an_error_gives_a_hint_and_no_password(store_at, postgres_url, old, new, kind, hint):
    with pytest.raises(StoreError, match=hint) as raised:
        await store_at(postgres_url.replace(old, new) if old else postgres_url + new)
    assert raised.type is kind
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "line",
    [
        'store = "postgresql://u:hunter2@x@db/f"',
        'store = "postgresql://u:x/hunter2@db/f"',
        'store = "postgresql://u:x hunter2@db/f"',
        'store = "postgresql://u:hunter2%@db/f"',
        'store = "postgresql://u:hunter2/f"',
        'store = "host=db password=hunter2"',
        'store = "mysql://u:hunter2@db/f"',
        'store = ["postgresql://u:hunter2@db/f"]',
        'store = "postgresql://u:hunter2@db/f',
        'stor = "postgresql://u:hunter2@db/f"',
    ],
)
def test_a_config_error_never_quotes_the_password(tmp_path, line):
    path = tmp_path / "fleetwatch.toml"
    path.write_text(f'{line}\n[[fleet]]\nname = "a"\ncloud = "static"\nhosts = "127.0.0.1"\n')
    with pytest.raises(ConfigError, match=r"fleetwatch\.toml:1: ") as raised:
        load_config(path)
    assert "hunter2" not in str(raised.value)


async def test_a_missing_driver_gives_a_hint(store_at, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    for name in [name for name in sys.modules if name.startswith("fleetwatch.store.postgres")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ConfigError, match=r"fleetwatch\[postgres\]"):
        await store_at("postgresql://127.0.0.1/none")


@pytest.mark.slow
async def test_tls_and_a_failover_to_a_standby(store_at, tmp_path):
    with served(fsync="off") as primary:
        certificate = primary.serve_tls()
        url = primary.new_database()
        with served(copy_of=primary, fsync="off") as standby:
            hosts = ",".join(
                f"127.0.0.1:{port}" for port in (free_port(), standby.port, primary.port)
            )
            tls = f"?sslmode=verify-full&sslrootcert={certificate}"
            store = await store_at(url.replace(f"127.0.0.1:{primary.port}", hosts) + tls, "60s")
            lease = await store.acquire("tiles", "me")
            await store.commit(lease, AT, events=[EVENT])
            with pytest.raises(StoreError, match="certificate"):
                await store_at(url.replace("127.0.0.1", "localhost") + tls)

            there = url.replace(str(primary.port), str(standby.port))
            (written,) = query(url, "SELECT pg_current_wal_lsn()::text")[0]
            replayed = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
            await until(lambda: query(standby.url("postgres"), replayed, [written])[0][0])
            primary.stop(crash=True)
            query(there, "SELECT pg_promote()")
            assert (await store.commit(lease, AT, events=[EVENT]))[0]["seq"] == 2
