"""Variants of the fake cloud: one that behaves like EC2, and ones whose listings lag."""

import asyncio
from asyncio import sleep
from contextlib import asynccontextmanager
from dataclasses import replace

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power, StopCause, StopRecord
from tests.support.fake_world import GOOD, HOUR, MINUTE, NO_CAPACITY, FakeWorld, now

GROUP = "the Auto Scaling group web"
DELETED_ON_EVICTION = {"can": frozenset({Action.START, Action.REBOOT})}


class FakeEc2(FakeWorld):
    """Behaves like EC2: causes show at once, and the terminated stay listed for an hour."""

    def __init__(self):
        super().__init__()
        self.launches = []
        self.by_token = {}
        self.sold_out = set()
        self.image = GOOD
        self.shows_after = 0
        self.loses_launch_answers = False
        self._listed_during = {}

    def rent(self, count=1, **fields):
        keys = {"cloud": "ec2", "scope": "us-east-1", "tags": {"role": "gpu"}, "gpu": self.image}
        can = {"can": frozenset({Action.REBOOT}), "can_at_a_loss": frozenset({Action.REPLACE})}
        return self.add(count, **keys | can | fields)

    def terminate(self, name, cause=StopCause.EVICTED):
        self.vms[name].set(power=Power.GONE, stop=cause and StopRecord(cause, f"{cause}"))
        self._listed_during[name] = (0, now() + HOUR)

    @property
    def live(self):
        return [name for name, vm in self.vms.items() if vm.power is not Power.GONE]

    async def list(self, fleets):
        spans = {name: self._listed_during.get(name, (0, now())) for name in self.vms}
        shown = [self.vms[name].machine for name, (a, b) in spans.items() if a <= now() <= b]
        await sleep(0.5)
        return {fleet.name: [*filter(fleet.selects, shown)] for fleet in fleets}

    async def begin(self, action, machine, *, force=False):
        if action is not Action.REPLACE:
            return await super().begin(action, machine, force=force)
        self.calls.append((action, machine.name))
        self.terminate(machine.name, StopCause.REQUESTED)
        if machine.owner:
            asyncio.get_running_loop().call_later(
                5 * MINUTE, lambda: self.rent(owner=GROUP, can=machine.can)
            )
        return None

    async def launch(self, launch):
        await sleep(0.3)
        self._fail("launch")
        if launch.token not in self.by_token:
            self.launches.append(launch)
            if (launch.size, launch.subnet) in self.sold_out or not self.capacity:
                raise CloudError(NO_CAPACITY)
            vm = self.by_token[launch.token] = self.rent(launch_token=launch.token)
            vm.booted_at = now()
            self._listed_during[vm.machine.name] = (now() + self.shows_after, float("inf"))
        await sleep(0.3)
        if self.loses_launch_answers:
            raise CloudError(CloudFailure(ErrorKind.UNCERTAIN, "Timeout", "no answer"))
        return self.by_token[launch.token].machine.id


def ec2_fleet(**keys):
    table = {"name": "tiles", "cloud": "ec2", "region": "us-east-1", "tags": {"role": "gpu"}}
    table |= {"mode": "repair", "size": 3, "launch_template": "train", "allow_replace": True}
    table["interval"] = "2m"  # hours of probes are most of a test's time
    return Ec2Fleet.model_validate({k: v for k, v in (table | keys).items() if v is not None})


class Lagging:
    """A mixin. Each listing is as old as the next of `ages`."""

    ages = (0,)

    def __init__(self):
        super().__init__()
        self.reads = 0
        self.listings = 0
        self._past = []  # (when, machines)

    def _remember(self):
        machines = [self.as_listed(vm) for vm in self.vms.values()]
        if not self._past or self._past[-1][1] != machines:
            self._past.append((now(), machines))

    def as_listed(self, vm):
        return self._listed(vm)

    async def list(self, fleets):
        self._remember()
        age = self.ages[self.listings % len(self.ages)]
        self.listings += 1
        then = [machines for at, machines in self._past if at <= now() - age]
        machines = then[-1] if then else self._past[0][1]
        await sleep(self.listing_takes)
        return {fleet.name: [*filter(fleet.selects, machines)] for fleet in fleets}

    async def get(self, machine):
        self.reads += 1
        if len(self.vms) < 20:
            self._remember()
        return await super().get(machine)

    @asynccontextmanager
    async def run_by(self, runner, *fleets, **keys):
        """Yields a function that lets time pass, under a daemon or with a sweep each minute."""

        async def sweeps(seconds):
            until = now() + seconds
            while now() < until:
                await self.sweep(*fleets, **keys)
                await sleep(MINUTE)

        if runner == "daemon":
            async with self.running_engine(*fleets, **keys):
                yield sleep
        else:
            await self.sweep(*fleets, **keys)
            yield sweeps

    def interruptions(self, name="vm0"):
        kinds = ("evicted", "stopped", "started", "rebooted", "gone", "left")
        return [step for step in self.timeline(name) if step.removeprefix("machine.") in kinds]


class LaggingWorld(Lagging, FakeWorld):
    """Its `replace` hook makes a machine anew under the old name."""

    async def run_hook(self, hook, fleet, machine, facts):
        if hook is Hook.REPLACE:
            self.add(**DELETED_ON_EVICTION).set(name=facts["machine"])
        return await super().run_hook(hook, fleet, machine, facts)

    def _named(self, machine):
        """A successor has its predecessor's name, and the fake cloud goes by names."""
        return replace(machine, name=machine.id.removeprefix("id-"))

    async def get(self, machine):
        return await super().get(self._named(machine))

    async def probe(self, record, fleet):
        return await super().probe(replace(record, machine=self._named(record.machine)), fleet)


class LaggingEc2(Lagging, FakeEc2):
    def as_listed(self, vm):
        return vm.machine
