"""Every released format opens whole, and can be copied to PostgreSQL."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fleetwatch.model.fleet_record import OBSERVED_PERIODS, ObservedPeriod
from fleetwatch.model.moment import Moment
from fleetwatch.store import opening, tables
from fleetwatch.store.database import LeaseHeld, StoreError
from fleetwatch.store.migrations import MIGRATIONS
from fleetwatch.store.store import Store
from tests.support.postgres import query

NEWEST = len(MIGRATIONS)
TABLES = "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'"


@pytest.fixture
def write_old_state(tmp_path):
    def write(number=NEWEST):
        (tmp_path / "state").mkdir()
        with closing(sqlite3.connect(tmp_path / "state/state.db")) as db:
            db.executescript(Path(__file__).with_name(f"format-{number}.sql").read_text())

    return write


@pytest.mark.parametrize("number", range(1, NEWEST + 1))
async def test_each_format_opens_whole(write_old_state, number, store_url, settings, store_at):
    write_old_state(number)
    if store_url:
        counts = await opening.copy_to_postgres(settings(store_url))
        assert (counts["machines"], counts["events"]) == (3, 18)
    store = await store_at(store_url)

    _, records = await store.load("tiles")
    moving, held, down = sorted(records, key=lambda record: record.machine.name)
    snapshot = await store.inbox.snapshot("tiles")
    assert moving.owed_start
    assert len(moving.attempts) == 1
    assert down.down
    assert held.noted[0].symptom.code == "xid.94"
    assert (snapshot.holds[0].machine_id, snapshot.pending_orders[0].order.kind) == ("id-vm1", "up")
    assert await store.host_key("id-vm1") == "ssh-ed25519 AAAA"
    assert await store.bad_cards(["GPU-vm0-1"], 0) == {"GPU-vm0-1"}
    assert len(await store.events_after(0)) == await store.last_seq() == 18
    if number > 1:
        assert await store.documents("tiles", OBSERVED_PERIODS) == {"1": ObservedPeriod(1, 2)}
        assert await store.logged_up_to(tables.event_log_name(settings(store_url))) == 11


async def test_the_clock_goes_on_across_a_copy(
    write_old_state, settings, postgres_url, database_at, tmp_path
):
    write_old_state()
    with closing(sqlite3.connect(tmp_path / "state/state.db")) as db, db:
        db.execute("UPDATE machines SET saved_at = 5e9")  # far from any wall clock
    old = await (await database_at()).clock()
    await opening.copy_to_postgres(settings(postgres_url))
    assert query(postgres_url, "SELECT origin > 1e9 FROM clocks") == [(True,)]
    new = await (await database_at(postgres_url)).clock()
    assert new().steady == pytest.approx(old().steady, abs=5)


async def test_a_state_that_is_in_use_is_not_copied(
    write_old_state, settings, postgres_url, store_at
):
    write_old_state()
    daemon = await store_at()
    lease = await daemon.acquire("tiles", "a daemon")
    with pytest.raises(LeaseHeld, match="a daemon"):
        await opening.copy_to_postgres(settings(postgres_url))
    await daemon.release(lease)
    assert (await opening.copy_to_postgres(settings(postgres_url)))["machines"] == 3


async def test_a_copy_is_all_or_nothing(write_old_state, settings, postgres_url, database_at):
    await database_at(postgres_url)
    write_old_state()
    config = settings(postgres_url)
    query(
        postgres_url,
        """CREATE FUNCTION lose() RETURNS trigger AS 'BEGIN RETURN NULL; END' LANGUAGE plpgsql;
        CREATE TRIGGER lossy BEFORE INSERT ON events FOR EACH ROW WHEN (NEW.seq = 7)
        EXECUTE FUNCTION lose()""",
    )
    with pytest.raises(StoreError, match="17 of the 18 rows of events"):
        await opening.copy_to_postgres(config)
    assert query(postgres_url, "SELECT count(*) FROM machines") == [(0,)]

    query(postgres_url, "DROP TRIGGER lossy ON events")
    assert (await opening.copy_to_postgres(config))["events"] == 18


async def test_nothing_is_copied_over_a_state(write_old_state, settings, postgres_url):
    write_old_state()
    await opening.copy_to_postgres(settings(postgres_url))
    with pytest.raises(opening.TargetInUse):
        await opening.copy_to_postgres(settings(postgres_url))


async def test_a_state_is_not_left_behind_by_mistake(write_old_state, postgres_url, store_at):
    write_old_state()
    with pytest.raises(StoreError, match="fleetwatch store copy"):
        await store_at(postgres_url)
    assert query(postgres_url, TABLES) == [(0,)]


async def test_a_scratch_copy_of_an_empty_database_makes_no_table(settings, postgres_url):
    (await opening.scratch_copy(settings(postgres_url)))[0].close()
    assert query(postgres_url, TABLES) == [(0,)]


async def test_a_write_to_a_scratch_copy_leaves_the_database_alone(
    write_old_state, settings, postgres_url
):
    config = settings(postgres_url)
    write_old_state()
    await opening.copy_to_postgres(config)
    with closing(Store((await opening.scratch_copy(config))[0])) as scratch:
        assert len((await scratch.load("tiles"))[1]) == 3
        await scratch.commit(await scratch.acquire("tiles", "dry"), Moment(0, 0), bad_cards=["x"])
    stored = "SELECT holder FROM leases UNION ALL SELECT identity FROM bad_cards"
    assert query(postgres_url, stored) == [("me",), ("GPU-vm0-1",)]


async def test_a_daemon_of_the_first_format_keeps_its_counters(write_old_state, store_at, tmp_path):
    write_old_state(1)
    await store_at(None)
    with closing(sqlite3.connect(tmp_path / "state/state.db")) as db:
        names = {name for (name,) in db.execute("SELECT name FROM counters")}
    assert names >= {"schema", "seq", "logged", "orders"}
