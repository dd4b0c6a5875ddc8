import asyncio
import json
from contextlib import closing

import pytest

from fleetwatch.model.events import Event
from fleetwatch.model.moment import Moment
from fleetwatch.notify.event_log import EventLog
from fleetwatch.store.database import StoreError
from fleetwatch.store.sqlite import Sqlite
from fleetwatch.store.store import Store


@pytest.fixture
def store():
    with closing(Store(Sqlite.in_memory())) as store:
        yield store


@pytest.fixture
def path(tmp_path):
    return tmp_path / "logs" / "events.jsonl"


async def happen(store, times):
    await store.commit(
        await store.acquire("f", "me"), Moment(0, 0), events=[Event("x", "f")] * times
    )


def seqs(path):
    return [json.loads(line)["seq"] for line in path.read_text().splitlines()]


async def test_it_resumes_wherever_a_crash_cut_the_file(store, path):
    await happen(store, 3)
    await EventLog(path, store).catch_up()
    whole = path.read_bytes()
    for length in range(whole.index(b"\n") + 1, len(whole)):
        path.write_bytes(whole[:length])
        await EventLog(path, store).catch_up()
        assert path.read_bytes() == whole


async def test_a_rotated_log_goes_on_without_repeats(store, path):
    await happen(store, 2)
    await EventLog(path, store).catch_up()
    path.rename(path.with_suffix(".1"))
    await happen(store, 1)
    await EventLog(path, store).catch_up()
    assert seqs(path) == [3]


async def test_a_log_older_than_the_store_keeps_its_numbering(store, path):
    path.parent.mkdir()
    path.write_text('{"seq": 41}\n')
    await EventLog(path, store).catch_up()
    await happen(store, 1)
    await EventLog(path, store).catch_up()
    assert seqs(path) == [41, 42]


async def test_writers_that_share_a_file_keep_one_order(store, path):
    await happen(store, 2500)
    await asyncio.gather(*(EventLog(path, store).catch_up() for _ in range(3)))
    assert seqs(path) == list(range(1, 2501))


async def test_a_file_that_another_state_writes_to_is_refused(store, path):
    await happen(store, 2)
    path.parent.mkdir()
    path.write_text('{"seq": 1, "event": "not ours"}\n')
    with pytest.raises(StoreError, match="another state's events"):
        await EventLog(path, store).catch_up()
