import sqlite3
from contextlib import closing

import pytest

from fleetwatch.model.events import Event
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.store.database import LeaseLost, StoreError
from fleetwatch.store.sqlite import Sqlite

MACHINE = Machine("id", "a", "ec2", "id", Power.RUNNING)


async def test_a_holder_that_was_replaced_can_write_nothing(store_at, tmp_path):
    first, second = await store_at(), await store_at()
    stale = await first.acquire("tiles", "the first")
    for lock in (tmp_path / "state").glob("*.lock"):
        lock.unlink()
    await second.acquire("tiles", "the second")
    with pytest.raises(LeaseLost):
        await first.commit(
            stale, Moment(0, 0), [MachineRecord("tiles", MACHINE)], [Event("x", "tiles")]
        )
    assert (await second.load("tiles"))[1] == await second.events_after(0) == []


def test_a_newer_store_is_refused_untouched(tmp_path):
    Sqlite.open(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "state.db")) as db, db:
        db.execute("UPDATE counters SET value = 99 WHERE name = 'schema'")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for opener in (Sqlite.open, Sqlite.in_memory):
        with pytest.raises(StoreError, match="newer fleetwatch"):
            opener(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_damaged_store_is_refused_untouched(tmp_path):
    (tmp_path / "state.db").write_bytes(b"not a database" * 100)
    with pytest.raises(StoreError, match="Nothing was deleted"):
        Sqlite.open(tmp_path)
    assert (tmp_path / "state.db").read_bytes() == b"not a database" * 100


async def test_the_state_is_private(store_at, tmp_path):
    await store_at()
    assert (tmp_path / "state").stat().st_mode & 0o777 == 0o700
    assert (tmp_path / "state/state.db").stat().st_mode & 0o777 == 0o600
