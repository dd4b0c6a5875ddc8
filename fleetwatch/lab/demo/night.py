"""A spot machine is evicted, comes back on a bad card, and is moved."""

import asyncio

from fleetwatch.lab import Vm
from fleetwatch.lab.demo.stage import Stage
from fleetwatch.lab.demo.story import Story

_MACHINES = 43
_VICTIM = "a10-17"
_STOP_CALLS = {"azure": "deallocate", "ec2": "StopInstances"}


class Night(Story):
    time_limit = 120

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._stop_call = _STOP_CALLS[stage.cloud]
        self._ssh_on_bad_card: float | None = None
        self.lab.narrate(self._note)

    async def play(self) -> None:
        stage = self.stage
        for number in range(1, _MACHINES + 1):
            await self.lab.add(f"a10-{number:02}", stage.cloud)
        stage.begin(
            f"A night on a pretend {stage.cloud_name}: {_MACHINES} spot machines with one "
            "A10 each.\nThe daemon, the cloud's SDK and SSH are real, and stay on loopback.",
            self.lab.config(mode="repair", interval="5s"),
        )
        await stage.start_daemon(typed=False)
        await stage.pause()
        await asyncio.gather(
            self.lab.evict(_VICTIM, onto_bad_card=True), stage.hears(f"{_VICTIM} is repaired")
        )

    def claims(self) -> dict[str, bool]:
        return {
            "every machine runs on a good card": self._healthy() == _MACHINES,
            "no other machine was touched": not self._bystanders(),
            "the bad card was left by one stop": len(self._stops()) == 1,
        }

    def conclude(self, cut_short: str | None) -> bool:
        self.stage.say(
            f"\nThe lab's own count: {self._healthy()} of {_MACHINES} machines run on a good card."
        )
        self.stage.say(
            f"Of the other {_MACHINES - 1}, fleetwatch touched {len(self._bystanders())}."
        )
        if (stops := self._stops()) and self._ssh_on_bad_card:
            self.stage.say(
                f"From SSH answering on the bad card to the {self._stop_call} call: "
                f"{stops[0] - self._ssh_on_bad_card:.1f} s."
            )
        if all(self.claims().values()):
            self.stage.say("The fleet is healed. To break one yourself, try `fleetwatch lab`.")
            return True
        self.stage.say("The night did not end with the fleet healed.")
        return False

    def _note(self, vm: Vm, news: str) -> None:
        if vm.host.bad and self._ssh_on_bad_card is None and news == "answers SSH":
            self._ssh_on_bad_card = vm.ssh_up_at

    def _healthy(self) -> int:
        return sum(vm.healthy for vm in self.lab.vms.values())

    def _bystanders(self) -> set[str | None]:
        return {call.machine for call in self.lab.actions} - {_VICTIM}

    def _stops(self) -> list[float]:
        return [call.at for call in self.lab.actions if call.name == self._stop_call]
