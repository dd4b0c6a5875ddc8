"""Asking the server as a program would, and changing its store as another process would."""

import json
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from fleetwatch.clouds import load_config
from fleetwatch.store import opening
from fleetwatch.store.store import Store
from tests.support.waiting import until


@dataclass
class Reply:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Client:
    def __init__(self, url, token=None):
        self.url, self.token = url, token

    async def __call__(self, path, method="GET", **headers):
        if self.token:
            headers = {"Authorization": f"Bearer {self.token}"} | headers
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        async with (
            aiohttp.ClientSession() as session,
            session.request(method, self.url + path, headers=headers) as reply,
        ):
            return Reply(reply.status, reply.headers, await reply.text())

    async def gets(self, path, status):
        async def reply():
            found = await self(path)
            return found.status == status and found

        return await until(reply)

    async def worker(self, name):
        reply = await self(f"api/v1/workers/{name}")
        return reply.status, reply.json["give_work"], reply.json["code"]

    async def metrics(self):
        """By name without its prefix, then the labels' values in the order of their names."""
        families = text_string_to_metric_families((await self("metrics")).text)
        return {
            (
                sample.name.removeprefix("fleetwatch_"),
                *dict(sorted(sample.labels.items())).values(),
            ): sample.value
            for family in families
            for sample in family.samples
        }


def with_a_job(config):
    path = config.state_dir.with_suffix(".toml")
    job = '[[job]]\nname = "llm"\nfleet = "tiles"\nsize = 2\ncommand = "true"\n'
    path.write_text(path.read_text() + job)
    return load_config(path)


@asynccontextmanager
async def editing(config):
    database = await opening.open_database(config, create=True, check=False)
    with closing(Store(database)) as store:
        editor = Editor(store, await database.clock(), await store.acquire("tiles", "a test"))
        await editor.reload()
        yield editor


class Editor:
    def __init__(self, store, clock, lease):
        self.store, self.clock, self._lease = store, clock, lease

    async def reload(self):
        self.state, records = await self.store.load("tiles")
        self.records = {record.machine.name: record for record in records}

    def twin(self, of, **fields):
        return replace(self.records[of], machine=replace(self.records[of].machine, **fields))

    async def save(self, *records, events=(), listed_ago=None, writes=()):
        at = self.clock()
        state = (
            None if listed_ago is None else replace(self.state, listed_at=at.steady - listed_ago)
        )
        await self.store.commit(self._lease, at, records, events, state, writes=writes)
