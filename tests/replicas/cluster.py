"""Replicas as real processes, each with a folder of its own, as if on a machine of its own."""

import asyncio
import json
import re
import signal
from collections import Counter
from contextlib import asynccontextmanager, suppress

import psycopg

from tests.support.command import Fleetwatch
from tests.support.waiting import until

HOSTS = ("a", "b", "c")
STOPS = ("deallocate", "StopInstances")
STARTS = ("start", "StartInstances")


class ReplicaCluster:
    """Hosts that share a database and a lab, and queries about what they have done."""

    def __init__(self, folder, lab, url, lease):
        self.folder, self.lab, self.url, self.lease = folder, lab, url, lease
        self.keys = {}  # for every fleet
        self.interval = "1s"
        self.hosts, self.connection = {}, None

    def ask(self, statement):
        """On one connection, since a login for each look would starve the replicas."""
        if self.connection:
            with suppress(psycopg.OperationalError):
                return self.connection.execute(statement).fetchall()
        self.connection = psycopg.connect(self.url, autocommit=True)
        return self.connection.execute(statement).fetchall()

    def fleets(self):
        """A fleet for each prefix of the machines' names."""
        tables = {}
        for vm in self.lab.vms.values():
            name = vm.name.partition("-")[0]
            keys = {"name": name, "names": [name, f"{name}-*"], "all": None, **self.keys}
            top, *kinds = self.lab.config(interval=self.interval, **keys).split("[[fleet]]")
            tables[name] = next(table for table in kinds if f'cloud = "{vm.cloud}"' in table)
        return "[[fleet]]".join([top, *tables.values()])

    def host(self, name, edit=str):
        if name not in self.hosts:
            (self.folder / name).mkdir()
            self.hosts[name] = Fleetwatch(self.folder / name)
            lease = f'lease = "{self.lease}"\n' if self.lease else ""
            self.hosts[name].configure(edit(f'store = "{self.url}"\n{lease}{self.fleets()}'))
        return self.hosts[name]

    def holders(self):
        """By fleet: the process id of its living holder."""
        found = self.ask(
            """SELECT fleet, offer::json->>'name' FROM leases JOIN replicas ON id = replica
            WHERE expires > extract(epoch FROM now())""",
        )
        return {fleet: int(re.search(r"process (\d+)", name)[1]) for fleet, name in found}

    def loads(self):
        return sorted(Counter(self.holders().values()).values())

    def process(self, pid):
        return next(p for host in self.hosts.values() for p in host.processes if p.pid == pid)

    def records(self):
        found = self.ask("SELECT name, record FROM machines WHERE departed = 0")
        return {name: json.loads(record) for name, record in found}

    def events(self, name=None):
        found = [
            json.loads(entry) for (entry,) in self.ask("SELECT entry FROM events ORDER BY seq")
        ]
        return [event for event in found if name in (None, event["event"])]

    def calls(self, names):
        return Counter(call.machine for call in self.lab.actions if call.name in names)

    def all_is_well(self):
        if not all(vm.healthy for vm in self.lab.vms.values()):
            return False
        unwell = """SELECT 1 FROM machines WHERE departed = 0
            AND (record NOT LIKE '%"findings":[]%' OR record NOT LIKE '%"repair":null%') LIMIT 1"""
        records = [] if self.ask(unwell) else self.records().values()
        return len(records) == len(self.lab.vms) and not any(
            record["unready"] for record in records
        )

    def logs_are_whole(self, *hosts):
        events = self.events()
        assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
        return all(self.hosts[name].events == events for name in hosts)


@asynccontextmanager
async def replica_cluster(folder, lab, url, lease=None):
    cluster = ReplicaCluster(folder, lab, url, lease)
    try:
        yield cluster
    finally:
        if cluster.connection:
            cluster.connection.close()
        processes = [process for host in cluster.hosts.values() for process in host.processes]
        results = [await process.end(signal.SIGKILL) for process in processes]
        said = "\n".join(result.out + result.err for result in results)
        (folder / "said").write_text(said)
    assert "Traceback" not in said, said
    assert "hunter2" not in said


async def kill_at_random(cluster, kills, chance, faults_per_kill=2):
    """Kill replicas while they repair. The benchmark runs this at length.

    Each machine has one fault at most. Returns those that had one, and the steps cut short.
    """
    lab, spare, spoiled, caught = cluster.lab, list(cluster.lab.vms), [], []
    chance.shuffle(spare)
    replicas = {name: await cluster.host(name).start("run") for name in HOSTS}
    for replica in replicas.values():
        await replica.says("is watching")
    await until(cluster.all_is_well, within=300)

    for _ in range(kills):
        holders = await until(cluster.holders, within=120)
        # Faults go where a living replica will meet them, or most kills would hit an idle one.
        living = {replica.pid: name for name, replica in replicas.items()}
        spare.sort(key=lambda name: holders.get(name.partition("-")[0]) not in living)
        fresh, spare = spare[:faults_per_kill], spare[faults_per_kill:]
        for name in fresh:
            lab.break_gpu(name)
        spoiled += fresh
        with suppress(TimeoutError):
            await until(lambda fresh=fresh: cluster.calls(STOPS).keys() & fresh, within=4)
        await asyncio.sleep(1.5 * chance.random() ** 2)

        holders, records = cluster.holders(), cluster.records().values()
        busy = [
            (holders.get(record["fleet"]), record["repair"]["step"])
            for record in records
            if record["repair"]
        ]
        victim = chance.choice(sorted({pid for pid, _ in busy if pid in living}) or sorted(living))
        result = await replicas[living[victim]].end(signal.SIGKILL)
        assert result.code == -signal.SIGKILL, result.err
        caught.append([step for pid, step in busy if pid == victim])
        replicas[living[victim]] = await cluster.host(living[victim]).start("run")
    return spoiled, caught
