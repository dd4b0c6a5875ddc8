"""Three real replicas on a real PostgreSQL, with the default lease: takeovers, kills and commits.

python -m benchmarks.replicas [--kills 100] [--fleets 30] [--takeovers 5] [--seed 0]

It needs PostgreSQL's server, and starts its own on loopback.
"""

import argparse
import asyncio
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import fleetwatch
from benchmarks.rig import CLOUDS, conclude
from fleetwatch.lab import Lab, Timings
from fleetwatch.model.events import Event
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.store.postgres.database import Postgres
from fleetwatch.store.store import Store
from tests.replicas.cluster import HOSTS, STARTS, STOPS, kill_at_random, replica_cluster
from tests.support.postgres import served
from tests.support.waiting import until

TIMINGS = Timings(0.6, 0.6, 0.4, spot_request_lag=0.1, ec2_restart=0.5, activity_log_lag=0.1)
TAKEOVER_TARGET = 15


@asynccontextmanager
async def open_cluster(server, seed, lease=None):
    """The replicas get the lab's credentials, and nothing of the caller's."""
    with tempfile.TemporaryDirectory(prefix="fleetwatch-", ignore_cleanup_errors=True) as name:
        async with Lab(Path(name) / "lab", TIMINGS, seed) as lab:
            kept = {"PATH": os.environ["PATH"], "HOME": name}
            os.environ.clear()
            os.environ.update(kept, PYTHONPATH=str(Path(fleetwatch.__file__).parents[1]))
            os.environ.update(lab.environment)
            lab.throttling = False  # hundreds of starts in minutes would drain the buckets
            async with replica_cluster(Path(name), lab, server.new_database(), lease) as cluster:
                yield cluster


async def takeover(server, seed):
    """From a kill -9 between stop and start, to the next holder's start; then a clean handover."""
    async with open_cluster(server, seed) as cluster:
        lab, killed_at = cluster.lab, []
        await lab.add("tiles")
        await asyncio.gather(*(cluster.host(name).daemon() for name in HOSTS))
        await asyncio.sleep(random.Random(seed).uniform(0, 2))  # anywhere between two renewals

        def on_news(vm, news):
            if news == "is stopped":
                cluster.process(cluster.holders()["tiles"]).send(signal.SIGKILL)
                killed_at.append(time.time())

        lab.narrate(on_news)
        lab.break_gpu("tiles")
        await until(lambda: cluster.events("repair.succeeded"), within=120)
        (start,) = [call for call in lab.actions if call.name in STARTS]

        leaver, began = cluster.holders()["tiles"], time.time()
        cluster.process(leaver).send(signal.SIGTERM)
        await until(lambda: cluster.holders().get("tiles", leaver) != leaver)
        return start.at - killed_at[0], time.time() - began


async def kills(server, options):
    async with open_cluster(server, options.seed, options.lease) as cluster:
        lab, began = cluster.lab, time.monotonic()
        for number in range(max(options.kills, options.fleets)):
            fleet = number % options.fleets
            await lab.add(f"fleet{fleet}-{number}", CLOUDS[fleet % 2])
        cluster.interval = "5s"
        chance = random.Random(options.seed)
        spoiled, caught = await kill_at_random(cluster, options.kills, chance, faults_per_kill=1)
        with suppress(TimeoutError):
            await until(
                lambda: cluster.all_is_well() and cluster.logs_are_whole(*HOSTS), within=300
            )
        with suppress(TimeoutError):
            await until(lambda: len(loads := cluster.loads()) == 3 and loads[2] - loads[0] < 2, 60)

        stops, steps = cluster.calls(STOPS), Counter(step for kill in caught for step in kill)
        print(
            f"{options.kills} kills in {time.monotonic() - began:.0f} s, {sum(map(bool, caught))} "
            f"of them in mid-repair: {dict(steps)}\n{len(lab.vms)} machines, {len(spoiled)} "
            f"faults, {stops.total()} stops, {len(cluster.events('fleet.taken_over'))} takeovers, "
            f"{len(cluster.events())} events; fleets for each replica at the end: {cluster.loads()}"
        )
        problems = [f"{vm.name} is left {vm.power}" for vm in lab.vms.values() if not vm.healthy]
        problems += [
            f"{name} had {stops[name]} stops"
            for name in lab.vms
            if stops[name] != (name in spoiled)
        ]
        return problems + ([] if cluster.logs_are_whole(*HOSTS) else ["a log file is not whole"])


async def commits(server, seconds=5):
    """One record and one event each, from three writers, with fsync on."""
    url = server.new_database()

    async def write(name):
        with closing(Postgres(url, lease=10)) as database:
            await database.migrate()
            store, clock, done = Store(database), await database.clock(), 0
            lease, until_then = await store.acquire(name, name), time.monotonic() + seconds
            record = MachineRecord(name, Machine(name, name, "ec2", name, Power.RUNNING))
            while time.monotonic() < until_then:
                await store.commit(lease, clock(), [record], [Event("x", name)])
                done += 1
            return done

    return sum(await asyncio.gather(*map(write, HOSTS))) / seconds


async def trial(options):
    with served() as server:
        print(f"{await commits(server):.0f} commits a second", flush=True)
        problems = []
        for number in range(options.takeovers):
            killed, stopped = await takeover(server, options.seed + number)
            print(f"kill -9 to start call: {killed:.1f} s; SIGTERM to new holder: {stopped:.1f} s")
            if killed >= TAKEOVER_TARGET:
                problems.append(f"a takeover took {killed:.1f} s")
        return problems + (await kills(server, options) if options.kills else [])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("kills", 100), ("fleets", 30), ("takeovers", 5), ("seed", 0)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--lease", help="for the kills; a short one makes them quicker")
    conclude(asyncio.run(trial(parser.parse_args())))
