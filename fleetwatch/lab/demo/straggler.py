"""One machine of a large fleet boots without SSH, and `wait` gets it going."""

from fleetwatch.lab.clients import toml_table
from fleetwatch.lab.demo.stage import Stage
from fleetwatch.lab.demo.story import Story

_REBOOT_CALLS = {"azure": "restart", "ec2": "RebootInstances"}
_SET_UP = "echo {rank} > rank && echo set up as one of {size}"
# This one computer answers for every guest, and may be busy with much else.
_PATIENT_SSH = {"connect_timeout": "2m", "probe_timeout": "2m"}


class Straggler(Story):
    def __init__(self, stage: Stage, machines: int = 125) -> None:
        super().__init__(stage)
        self.names = [f"node{number:03}" for number in range(1, machines + 1)]
        self.straggler = self.names[machines * 3 // 5]

    async def play(self) -> None:
        stage = self.stage
        await self.set_up()
        if stage.web:
            await stage.start_daemon()
        stage.relaying = False  # `wait` tells the same news
        await stage.command("wait", "train", "--hostfile", "hosts")
        hosts = self._hosts()
        self.stage.say(
            "\n".join(["\n$ head -n 3 hosts", *hosts[:3], "$ wc -l < hosts", str(len(hosts))])
        )
        await stage.pause()
        await stage.command("exec", "train", "--", _SET_UP)

    async def set_up(self) -> None:
        stage, lab = self.stage, self.lab
        for name in self.names:
            await lab.add(name, stage.cloud, gpus=0, running=name != self.straggler)
        grace = "25s" if stage.web else "10s"
        fleet = {"name": "train", "size": len(self.names), "boot_grace": grace}
        stage.begin(
            f"A new cluster on a pretend {stage.cloud_name}: {len(self.names)} machines.\n"
            "The cloud calls them all running, but one will offer no SSH until it is rebooted.",
            lab.config("repair", "30s", ssh=_PATIENT_SSH, **fleet),
            toml_table("[[fleet]]", {**fleet, "mode": "repair"}),
        )
        lab.boot_without_ssh(self.straggler)
        await lab.start(self.straggler)

    def claims(self) -> dict[str, bool]:
        lab, size = self.lab, len(self.names)
        good = [vm.private_address for vm in lab.vms.values() if vm.healthy]
        calls = [(call.machine, call.name) for call in lab.actions]
        marks = [lab.sysroot(name) / "home" / "rank" for name in self.names]
        ranks = {mark.read_text() for mark in marks if mark.exists()}
        return {
            f"the host file holds all {size} machines, and each answers SSH": (
                len(good) == size and self._hosts() == good
            ),
            f"{self.straggler} was rebooted once, and nothing else was touched": (
                calls == [(self.straggler, _REBOOT_CALLS[self.stage.cloud])]
            ),
            "the command left a different rank on each machine's disk": len(ranks) == size,
        }

    def _hosts(self) -> list[str]:
        path = self.stage.folder / "hosts"
        return path.read_text().split() if path.exists() else []
