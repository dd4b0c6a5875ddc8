import itertools
from contextlib import closing

import pytest

from fleetwatch.config.settings import Config
from fleetwatch.model.events import Event
from fleetwatch.model.moment import Moment
from fleetwatch.store.opening import open_database
from fleetwatch.store.queries import EventFilter
from fleetwatch.store.store import Store


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_every_way_through_the_indexes_agrees_with_a_plain_filter(kind, request, tmp_path):
    url = request.getfixturevalue("postgres_url") if kind == "postgres" else None
    config = Config.model_construct(state_dir=tmp_path, store=url)
    with closing(Store(await open_database(config, create=True, check=False))) as store:
        lease, logged = await store.acquire("a", "test"), []
        kinds = ("machine.gone", "machine.verdict", "job.ended")
        for n, (fleet, name, machine) in enumerate(itertools.product("ab", kinds, (None, *"xy"))):
            event = Event(name, fleet, machine, machine, job=("Llm", "llm", "l%")[n % 4 % 3])
            logged += await store.commit(lease, Moment(n, 100 + n // 2), events=[event])
        parts = itertools.product(
            (None, 102),
            (None, 107),
            (None, ["b"], []),
            (None, ["x"], ["x", "y"], []),
            (None, ["machine.*"], ["job.ended", "*.gone"], ["none"]),
            ((), [("job", "llm")], [("job", "l%"), ("machine", "y")]),
        )
        for selection in itertools.starmap(EventFilter, parts):
            wanted = list(filter(selection.matches, logged))
            assert await store.history.events(selection) == wanted
            assert await store.history.events(selection, last=2) == wanted[-2:]
        pages = [page async for page in store.history.pages(EventFilter(), up_to=5)]
        assert pages == [logged[:5]]
        latest = await store.history.latest_by_machine(
            EventFilter(until=102, machine_ids=["x", "y"])
        )
        assert latest == {"x": logged[4], "y": logged[5]}
