"""The prober and the hooks against the lab's guests, over real SSH."""

import time
from contextlib import closing

import pytest

from fleetwatch.guest import hooks
from fleetwatch.guest.prober import SshProber
from fleetwatch.lab import LabError
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.ssh.client import SshClient
from fleetwatch.store.sqlite import Sqlite
from fleetwatch.store.store import Store
from tests.guest.probes.guest import XID, codes, fleet


class Controller:
    def __init__(self, lab, store):
        self.client = SshClient(store)
        self.prober = SshProber(self.client)
        self._ssh = {"user": lab.ssh_user, "key": str(lab.ssh_key), "port": lab.ssh_port}

    def fleet(self, **ssh):
        return fleet(ssh=self._ssh | ssh)

    async def probe(self, vm, at=None, **ssh):
        return await self.prober.probe(MachineRecord("rack", listed(vm, at)), self.fleet(**ssh))


def listed(vm, at=None):
    """As its cloud lists it, perhaps with another machine's address."""
    address = (at or vm).private_address
    return Machine(vm.id, vm.name, vm.cloud, vm.id, Power.RUNNING, private_address=address)


@pytest.fixture
async def controller(lab):
    with closing(Store(Sqlite.in_memory())) as store:
        controller = Controller(lab, store)
        yield controller
        await controller.prober.close()


async def test_a_lab_guest_is_healthy_until_its_kernel_says_otherwise(lab, controller):
    vm = await lab.add("a", gpus=2)
    assert codes(await controller.probe(vm)) == []
    lab.log_kernel("a", XID.format(79))
    assert codes(await controller.probe(vm)) == ["xid.79"]
    await lab.reboot("a")
    assert codes(await controller.probe(vm)) == []


@pytest.mark.parametrize("end", ["by itself", "by a reboot"])
async def test_work_shows_until_it_ends(lab, controller, end):
    vm = await lab.add("a", gpus=2)
    lab.set_work("a", utilization=73)
    report = await controller.probe(vm)
    assert report.cuda_in_use
    assert [gpu.utilization for gpu in report.gpus if gpu.busy] == [73, 73]

    if end == "by itself":
        lab.set_work("a", None)
    else:
        await lab.reboot("a")
    report = await controller.probe(vm)
    assert report.cuda_in_use is False
    assert [gpu.utilization for gpu in report.gpus if gpu.busy is False] == [0, 0]


async def test_work_needs_a_gpu_and_a_percentage(lab):
    await lab.add("a")
    await lab.add("plain", gpus=0)
    with pytest.raises(LabError, match="0 to 100"):
        lab.set_work("a", 101)
    with pytest.raises(LabError, match="no GPU"):
        lab.set_work("plain")


async def test_old_errors_show_only_in_the_lifetime_count(lab, controller):
    vm = await lab.add("a")
    lab.add_old_errors("a", errors=3)
    (gpu,) = (await controller.probe(vm)).gpus
    assert (gpu.lifetime.uncorrectable, gpu.volatile.uncorrectable) == (3, 0)


async def test_the_uptime_can_be_chosen(lab, controller):
    vm = await lab.add("a")
    lab.set_uptime("a", 100)
    assert 100 <= (await controller.probe(vm)).uptime < 160


async def test_nvidia_smi_takes_as_long_as_the_timings_say(lab, controller):
    vm = await lab.add("a")
    lab.timings.smi, began = 1.5, time.monotonic()
    assert (await controller.probe(vm)).gpus
    assert time.monotonic() - began >= 1.5


async def test_a_slow_machine_stays_judged_however_long_the_interval(lab, controller):
    vm = await lab.add("a", gpus=2)
    lab.timings.smi = 3
    assert codes(await controller.probe(vm, probe_timeout="3s")) == ["smi.timeout"]
    while not (await controller.probe(vm, probe_timeout="3s")).gpus:
        assert time.time() < vm.ssh_up_at + 60

    lab.set_uptime("a", 7200 + 1800)
    report = await controller.probe(vm, probe_timeout="3s")
    assert (len(report.gpus), codes(report)) == (2, [])
    assert report.gpus_age < 10


@pytest.mark.parametrize("cloud", ["azure", "ec2"])
async def test_another_machine_at_its_address_is_not_probed(lab, controller, cloud):
    vm, other = await lab.add("a", cloud), await lab.add("b", cloud)
    lab.break_gpu("b")
    report = await controller.probe(vm, at=other)
    assert codes(report) == ["ssh.wrong_machine"]
    assert report.boot_id is None
    assert report.gpus is None
    assert (await controller.probe(other)).gpus


@pytest.mark.parametrize("cloud", ["azure", "ec2"])
async def test_a_hook_runs_only_on_its_own_machine(lab, controller, cloud):
    vm, other = await lab.add("a", cloud), await lab.add("b", cloud)
    ran = lab.sysroot("b") / "home/ran"
    result = await hooks.run_on_guest(
        controller.client, listed(vm, other), controller.fleet(), ">ran", {}, 60
    )
    assert "another machine" in str(result)
    assert not ran.exists()
    await hooks.run_on_guest(controller.client, listed(other), controller.fleet(), ">ran", {}, 60)
    assert ran.exists()
