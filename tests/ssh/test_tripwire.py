import asyncio
import time
from contextlib import suppress

import pytest

from fleetwatch.guest.prober import SshProber
from fleetwatch.model.health import TripwireEnd
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from tests.guest.probes.guest import XID, codes, fleet
from tests.support.processes import processes_with
from tests.support.waiting import until


class Follower:
    def __init__(self, client, host, **ssh):
        self.prober, self.fleet = SshProber(client), fleet(gpus=0, ssh=ssh)
        machine = Machine("m1", host, "static", host, Power.RUNNING, private_address=host)
        self.record, self.trips = MachineRecord("rack", machine), []

    async def start(self):
        armed = asyncio.Event()
        self.task = asyncio.create_task(
            self.prober.follow(
                self.record, self.fleet, lambda: self.trips.append(time.monotonic()), armed.set
            )
        )
        await until(lambda: armed.is_set() or self.task.done())
        return self.task

    async def probe(self):
        return codes(await self.prober.probe(self.record, self.fleet))


@pytest.fixture
def follower(sshd, client):
    return Follower(client, sshd.host, user=sshd.user, key=str(sshd.key), port=sshd.port)


async def nothing_is_left(sshd):
    await until(lambda: not processes_with(f"FLEETWATCH_SYSROOT={sshd.folder}"))


async def test_it_shares_the_probes_connection_and_leaves_nothing_however_it_ends(follower, sshd):
    assert await follower.probe() == []
    following = await follower.start()
    sshd.system.log_kernel(XID.format(79))
    await until(lambda: follower.trips)
    assert await follower.probe() == ["xid.79"]
    assert processes_with(f"FLEETWATCH_SYSROOT={sshd.folder}")

    following.cancel()
    await nothing_is_left(sshd)
    following = await follower.start()
    assert sshd.connections == 1
    follower.prober.forget("m1")
    assert await following is TripwireEnd.ENDED
    await nothing_is_left(sshd)

    following = await follower.start()
    sshd.stop()
    assert await following is TripwireEnd.DROPPED
    await nothing_is_left(sshd)
    assert await (await follower.start()) is TripwireEnd.DROPPED
    assert len(follower.trips) == 1


async def test_it_gives_way_where_it_can_read_nothing_or_takes_the_only_session(follower, sshd):
    sshd.restart("MaxSessions 1")
    following = await follower.start()
    assert await follower.probe() == []
    await following
    assert await (await follower.start()) is TripwireEnd.UNAVAILABLE

    follower.prober.forget("m1")
    sshd.system.install("dmesg", "exit 1")
    assert await (await follower.start()) is TripwireEnd.UNAVAILABLE


async def test_a_guest_that_floods_the_channel_is_held_back(follower, sshd):
    sshd.on_login("echo fleetwatch:armed; exec yes fleetwatch:tripped")
    following = await follower.start()
    spent = time.process_time()
    await until(lambda: len(follower.trips) >= 3)
    first, second, third = follower.trips[:3]
    assert second - first > 0.9
    assert third - second > 1.9
    assert time.process_time() - spent < (third - first) / 2
    following.cancel()
    with suppress(asyncio.CancelledError):
        await following


async def test_a_lab_guest_trips_it_and_drops_it(lab, client):
    vm = await lab.add("a", gpus=1)
    login = {"user": lab.ssh_user, "key": str(lab.ssh_key), "port": lab.ssh_port}
    follower = Follower(client, vm.private_address, **login)
    following = await follower.start()
    lab.log_kernel("a", XID.format(79))
    await until(lambda: follower.trips)
    await lab.reboot("a")
    assert await following is TripwireEnd.DROPPED
