import itertools

import pytest

from fleetwatch.model.events import Event
from fleetwatch.model.moment import Moment
from fleetwatch.store.queries import EventFilter


@pytest.fixture
async def store(store_at, store_url):
    return await store_at(store_url)


@pytest.fixture
async def logged(store):
    """Events of each fleet, kind and machine, two to a second."""
    lease, entries = await store.acquire("a", "test"), []
    kinds = ("machine.gone", "machine.verdict", "job.ended")
    for n, (fleet, name, machine) in enumerate(itertools.product("ab", kinds, (None, *"xy"))):
        event = Event(name, fleet, machine, machine, job=("Llm", "llm", "l%")[n % 4 % 3])
        entries += await store.commit(lease, Moment(n, 100 + n // 2), events=[event])
    return entries


@pytest.mark.slow
async def test_every_way_through_the_indexes_agrees_with_a_plain_filter(store, logged):
    parts = itertools.product(
        (None, 102),
        (None, 107),
        (None, ["b"], []),
        (None, ["x"], ["x", "y"], []),
        (None, ["machine.*"], ["job.ended", "*.gone"], ["none"]),
        ((), [("job", "llm")], [("job", "l%"), ("machine", "y")]),
    )
    for wanted in itertools.starmap(EventFilter, parts):
        expected = list(filter(wanted.matches, logged))
        assert await store.history.events(wanted) == expected
        assert await store.history.events(wanted, last=2) == expected[-2:]


async def test_pages_end_at_the_given_event(store, logged):
    pages = [page async for page in store.history.pages(EventFilter(), up_to=5)]
    assert pages == [logged[:5]]


async def test_the_latest_event_of_each_machine(store, logged):
    latest = await store.history.latest_by_machine(EventFilter(until=102, machine_ids=["x", "y"]))
    assert latest == {"x": logged[4], "y": logged[5]}
