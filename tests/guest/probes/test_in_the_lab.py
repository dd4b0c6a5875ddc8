from contextlib import closing

from fleetwatch.guest.prober import SshProber
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.record import Record
from fleetwatch.ssh.client import SshClient
from fleetwatch.store.sqlite import Database
from fleetwatch.store.store import Store
from tests.guest.probes.guest import XID, codes, fleet


async def test_a_lab_guest_is_healthy_until_its_kernel_says_otherwise(lab):
    vm = await lab.add("a", gpus=2)
    machine = Machine("a", "a", "static", "a", Power.RUNNING, private_address=vm.private_address)
    settings = fleet(ssh={"user": lab.ssh_user, "key": str(lab.ssh_key), "port": lab.ssh_port})
    with closing(Store(Database.in_memory())) as store:

        async def probe():
            return codes(await SshProber(SshClient(store)).probe(Record("rack", machine), settings))

        assert await probe() == []
        lab.log_kernel("a", XID.format(79))
        assert await probe() == ["xid.79"]
        await lab.reboot("a")
        assert await probe() == []
