"""What every story has: a plot, a verdict that can go against it, and an encore for the page."""

import asyncio
import random
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import suppress

from fleetwatch.lab import Vm
from fleetwatch.lab.demo.stage import Stage
from fleetwatch.lab.errors import LabError

_ENCORE_MACHINES = 24
_ENCORE_BEAT = 12.0
_TROUBLES_IN_A_LIFE = 2  # with more, fleetwatch would rightly park machine after machine


class Story(ABC):
    time_limit: float = 300

    def __init__(self, stage: Stage) -> None:
        self.stage, self.lab = stage, stage.lab

    @abstractmethod
    async def play(self) -> None: ...

    @abstractmethod
    def claims(self) -> dict[str, bool]:
        """By the lab's own state and the job's own output, never by what fleetwatch says it did."""

    def figures(self) -> list[str]:
        return []

    def conclude(self, cut_short: str | None) -> bool:
        if cut_short:
            self.stage.say(f"\n{cut_short}")
            return False
        claims = self.claims()
        self.stage.say("\nChecked against the lab's own record:")
        for claim, holds in claims.items():
            self.stage.say(f"  {'yes' if holds else 'NO ':<3}  {claim}")
        for figure in self.figures():
            self.stage.say(figure)
        self.stage.say(f"The story {'ended' if all(claims.values()) else 'did not end'} well.")
        return all(claims.values())

    async def encore(self) -> None:
        """Trouble without end, at a pace that fleetwatch's limits allow."""
        lab = self.lab
        lab.capacity = True
        gpus = next(iter(lab.vms.values())).gpus
        for number in range(len(lab.vms) + 1, _ENCORE_MACHINES + 1):
            await lab.add(f"spare-{number:02}", self.stage.cloud, gpus=gpus)
        troubles: Counter[Vm] = Counter()
        while True:
            await self.linger()
            if healthy := [vm for vm in lab.vms.values() if vm.healthy]:
                vm = random.choice(healthy)
                troubles[vm] += 1
                with suppress(LabError):  # fleetwatch got to it first
                    await self._trouble(vm, worn_out=troubles[vm] > _TROUBLES_IN_A_LIFE)

    async def linger(self) -> None:
        """One beat of the encore, which ends if the daemon does."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.stage.until(lambda: False), _ENCORE_BEAT)

    async def _trouble(self, vm: Vm, *, worn_out: bool) -> None:
        if worn_out:
            await self.lab.delete(vm.name)
            await self.lab.add(vm.name, vm.cloud, gpus=vm.gpus)
        elif vm.gpus and random.random() < 0.4:
            self.lab.break_gpu(vm.name)
        else:
            await self.lab.evict(vm.name, onto_bad_card=bool(vm.gpus) and random.random() < 0.5)
