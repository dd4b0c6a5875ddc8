"""kill -9 the real daemon at random moments of its repairs, and check that no harm comes of it.

python -m benchmarks.kill [--kills 200] [--seed 0]

The seed fixes the faults and the delays. Where a kill lands also depends on the computer's speed.
"""

import argparse
import asyncio
import itertools
import json
import random
import signal
import time
from collections import Counter

from benchmarks.rig import CLOUDS, conclude, open_rig
from fleetwatch.lab import Timings
from fleetwatch.lab.model import Power

# In each cloud. Three of 15 is all that may be repaired at once, and too few for a storm.
FAULTY, SPARE, REPAIRED = 3, 6, 6
TIMINGS = Timings(0.6, 0.6, 0.4, spot_request_lag=0.1, ec2_restart=0.5, activity_log_lag=0.1)
HOOKS = {"drain": "touch ~/drained; sleep 0.2", "ready": "sleep 0.2; rm -f ~/drained"}
DISRUPTIONS = {"deallocate", "restart", "redeploy", "StopInstances", "RebootInstances"}
SETTLE_SECONDS = 180


async def within(seconds, condition, every=0.005):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        await asyncio.sleep(every)
    return met


def work_in_hand(rig):
    """Where each unfinished repair stands in the store, by machine."""
    work = {}
    for name, text in rig.query("SELECT name, record FROM machines WHERE NOT departed"):
        record = json.loads(text)
        if repair := record["repair"]:
            has_call = repair["step"] != "verify"
            work[name] = repair["step"] + (f", call {repair['call']}" if has_call else "")
        elif record["unready"]:
            work[name] = "ready"
    return work


class Supply:
    """Keeps one cloud supplied with faulty machines.

    Each has one fault in its life, so no budget runs out, and one stop is all that it needs.
    A repaired machine stays for a while, so that a late second stop would still find it.
    """

    def __init__(self, lab, cloud, chance):
        self.lab, self.cloud, self.chance = lab, cloud, chance
        self.spare, self.faulty, self.repaired, self.spoiled = [], [], [], set()
        self._numbers = itertools.count()

    async def stock(self, machines):
        for _ in range(machines):
            name = f"{self.cloud}-{next(self._numbers)}"
            self.spare.append(await self.lab.add(name, self.cloud))

    async def turn_over(self, work):
        for vm in [vm for vm in self.faulty if self.is_well(vm) and vm.name not in work]:
            self.faulty.remove(vm)
            self.repaired.append(vm)
        while len(self.repaired) > REPAIRED and self.is_well(self.repaired[0]):
            await self.lab.delete(self.repaired.pop(0).name)
            await self.stock(1)
        while len(self.faulty) < FAULTY and self.spare:
            vm = self.spare.pop(0)
            self.faulty.append(vm)
            self.spoiled.add(vm.name)
            if self.chance.random() < 0.25:
                await self.lab.evict(vm.name, onto_bad_card=True)
            else:
                self.lab.break_gpu(vm.name)

    def is_well(self, vm):
        return vm.healthy and not (self.lab.sysroot(vm.name) / "home/drained").exists()


async def wait_for_a_moment(rig, chance):
    """Most kills wait for a sign of progress, or on a busy computer no daemon would make any."""
    lab, log = rig.lab, rig.state / "events.jsonl"

    async def next_change(read, seconds):
        before = read()
        await within(seconds, lambda: read() != before or not rig.alive)

    sign, share = chance.choice(["call", "event", "event", "action"]), chance.random()
    await next_change(lambda: len(lab.calls), 60)
    if sign == "event":
        await next_change(lambda: log.exists() and log.stat().st_size, 10)
    elif sign == "action":
        await next_change(lambda: len(lab.actions), 5)
    await asyncio.sleep(1.5 * share**2)  # often short, since a call in flight is soon over


def find_harm(rig, supplies):
    lab, problems = rig.lab, []
    stops = Counter(call.machine for call in lab.actions if call.name in DISRUPTIONS)
    for vm in lab.vms.values():
        supply = supplies[vm.cloud]
        wrong = []
        if vm.power is not Power.DELETED and not supply.is_well(vm):
            state = "bad or drained" if vm.power is Power.RUNNING else vm.power
            wrong.append(f"is left {state}")
        if stops[vm.name] != (faults := int(vm.name in supply.spoiled)):
            wrong.append(f"had {stops[vm.name]} stops for {faults} faults")
        if wrong:
            timeline = "".join(
                f"\n  {event['ts']} {event['event']} {event.get('action', '')}: {event['reason']}"
                for event in rig.events
                if event.get("machine") == vm.name
            )
            problems.append(f"{vm.name} {' and '.join(wrong)}{timeline}")
    [(last,)] = rig.query("SELECT value FROM counters WHERE name = 'seq'")
    if [event["seq"] for event in rig.events] != list(range(1, last + 1)):
        problems.append(f"the log's seq is not 1 to {last}, each once and in order")
    return problems


def show(kills, machines):
    print("\nKills that found a machine in each step (and how many different machines):")
    print(f"{'':<24}" + "".join(f"{cloud:>12}" for cloud in CLOUDS))
    for step in sorted({step for step, _ in kills}):
        cells = (f"{kills[step, cloud]} ({machines[step, cloud]})" for cloud in CLOUDS)
        print(f"{step:<24}" + "".join(f"{cell:>12}" for cell in cells))


async def trial(kills, seed):
    async with open_rig(TIMINGS, seed) as rig:
        lab, chance, began = rig.lab, random.Random(seed), time.monotonic()
        lab.throttling = False  # hundreds of starts in minutes would drain the buckets
        supplies = {cloud: Supply(lab, cloud, random.Random(f"{seed}/{cloud}")) for cloud in CLOUDS}
        for supply in supplies.values():
            await supply.stock(FAULTY + SPARE + REPAIRED)
        rig.config.write_text(lab.config(interval="2s", **HOOKS))

        problems, landed, caught, work, idle = [], Counter(), set(), {}, 0
        for number in range(1, kills + 1):
            turning = asyncio.gather(*(supply.turn_over(work) for supply in supplies.values()))
            await rig.start()
            await wait_for_a_moment(rig, chance)
            code = await rig.end(signal.SIGKILL)
            await turning
            if code != -signal.SIGKILL:
                return [f"the daemon ended by itself, with status {code}: {rig.err.read_text()}"]
            work = work_in_hand(rig)
            landed.update({(step, lab.vms[name].cloud) for name, step in work.items()})
            caught.update(work.items())
            idle += not work
            if number % 10 == 0:
                seconds = time.monotonic() - began
                print(f"{number} kills, {len(lab.actions)} actions, {seconds:.0f} s", flush=True)

        def settled():
            machines = [vm for vm in lab.vms.values() if vm.power is not Power.DELETED]
            return all(supplies[vm.cloud].is_well(vm) for vm in machines) and not work_in_hand(rig)

        await rig.start()
        if not await within(SETTLE_SECONDS, settled, every=0.5):
            problems.append(f"not settled after {SETTLE_SECONDS} s: {work_in_hand(rig)}")
        await asyncio.sleep(5)  # two more rounds, in which nothing should happen
        if code := await rig.end(signal.SIGTERM):
            problems.append(f"the last daemon ended with status {code}")

        show(landed, Counter((step, lab.vms[name].cloud) for name, step in caught))
        print("faults:", {cloud: len(supply.spoiled) for cloud, supply in supplies.items()})
        print(f"{kills} kills, {idle} of them with no repair in hand; {len(rig.events)} events")
        print("events:", dict(Counter(event["event"] for event in rig.events).most_common()))
        return problems + rig.tracebacks() + find_harm(rig, supplies)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    conclude(asyncio.run(trial(options.kills, options.seed)))
