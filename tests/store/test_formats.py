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
def lay_down(tmp_path):
    def lay(number=NEWEST):
        (tmp_path / "state").mkdir()
        with closing(sqlite3.connect(tmp_path / "state/state.db")) as db:
            db.executescript(Path(__file__).with_name(f"format-{number}.sql").read_text())

    return lay


@pytest.mark.parametrize("number", range(1, NEWEST + 1))
async def test_each_format_opens_whole(lay_down, number, either, settings, store_at):
    lay_down(number)
    if either:
        counts = await opening.copy_to_postgres(settings(either))
        assert (counts["machines"], counts["events"]) == (3, 18)
    store = await store_at(either)

    _, records = await store.load("tiles")
    moving_now, held, down = sorted(records, key=lambda record: record.machine.name)
    snapshot = await store.inbox.snapshot("tiles")
    assert (moving_now.owed_start, len(moving_now.attempts), down.down) == (True, 1, True)
    assert held.noted[0].symptom.code == "xid.94"
    assert (snapshot.holds[0].machine_id, snapshot.pending_orders[0].order.kind) == ("id-vm1", "up")
    assert await store.host_key("id-vm1") == "ssh-ed25519 AAAA"
    assert await store.bad_cards(["GPU-vm0-1"], 0) == {"GPU-vm0-1"}
    assert len(await store.events_after(0)) == await store.last_seq() == 18
    if number > 1:
        assert await store.documents("tiles", OBSERVED_PERIODS) == {"1": ObservedPeriod(1, 2)}
        assert await store.logged_up_to(tables.event_log_name(settings(either))) == 11


async def test_the_clock_goes_on_across_a_copy(
    lay_down, settings, postgres_url, database_at, tmp_path
):
    lay_down()
    with closing(sqlite3.connect(tmp_path / "state/state.db")) as db, db:
        db.execute("UPDATE machines SET saved_at = 5e9")  # far from any wall clock
    old = await (await database_at()).clock()
    await opening.copy_to_postgres(settings(postgres_url))
    assert query(postgres_url, "SELECT origin > 1e9 FROM clocks") == [(True,)]
    new = await (await database_at(postgres_url)).clock()
    assert new().steady == pytest.approx(old().steady, abs=5)


async def test_a_copy_is_all_or_nothing(lay_down, settings, postgres_url, store_at, database_at):
    await database_at(postgres_url)
    lay_down()
    config, daemon = settings(postgres_url), await store_at()
    lease = await daemon.acquire("tiles", "a daemon")
    with pytest.raises(LeaseHeld, match="a daemon"):
        await opening.copy_to_postgres(config)
    await daemon.release(lease)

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
    await opening.copy_to_postgres(config)
    with pytest.raises(opening.TargetInUse):
        await opening.copy_to_postgres(config)


async def test_a_state_is_not_left_behind_by_mistake(lay_down, postgres_url, store_at):
    lay_down()
    with pytest.raises(StoreError, match="fleetwatch store copy"):
        await store_at(postgres_url)
    assert query(postgres_url, TABLES) == [(0,)]


async def test_a_scratch_copy_leaves_the_database_alone(lay_down, settings, postgres_url):
    config = settings(postgres_url)
    (await opening.scratch_copy(config))[0].close()
    assert query(postgres_url, TABLES) == [(0,)]

    lay_down()
    await opening.copy_to_postgres(config)
    with closing(Store((await opening.scratch_copy(config))[0])) as scratch:
        assert len((await scratch.load("tiles"))[1]) == 3
        await scratch.commit(await scratch.acquire("tiles", "dry"), Moment(0, 0), bad_cards=["x"])
    stored = "SELECT holder FROM leases UNION ALL SELECT identity FROM bad_cards"
    assert query(postgres_url, stored) == [("me",), ("GPU-vm0-1",)]


async def test_a_daemon_of_the_first_format_keeps_its_counters(lay_down, store_at, tmp_path):
    lay_down(1)
    await store_at(None)
    with closing(sqlite3.connect(tmp_path / "state/state.db")) as db:
        names = {name for (name,) in db.execute("SELECT name FROM counters")}
    assert names >= {"schema", "seq", "logged", "orders"}
