"""Calls to members over real SSH."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest

from fleetwatch.clouds import load_config
from fleetwatch.guest.jobs import LaunchTarget
from fleetwatch.guest.jobs.launcher import SshLauncher
from fleetwatch.model.jobs import Generation, LaunchState, Member, MemberCall
from fleetwatch.model.machine import Machine, Power
from fleetwatch.ssh.client import SshClient
from fleetwatch.store.sqlite import Sqlite
from fleetwatch.store.store import Store


@pytest.fixture
async def launcher():
    with closing(Store(Sqlite.in_memory())) as store:
        client = SshClient(store)
        yield SshLauncher(client)
        await client.close()


@pytest.fixture
async def target(lab, tmp_path):
    vm, root = await lab.add("a"), lab.sysroot("a")
    (tmp_path / "f.toml").write_text(lab.config())
    (fleet,) = load_config(tmp_path / "f.toml").fleet
    boot = (root / "proc/sys/kernel/random/boot_id").read_text().strip()
    member = Member(vm.id, "a", vm.private_address, 0, boot, 0, user=lab.ssh_user)
    generation = Generation("llm", 1, "exec /bin/sleep 300", "each", "all", 0, (member,), vm.id)
    machine = Machine(vm.id, "a", "azure", "", Power.RUNNING, private_address=vm.private_address)
    return LaunchTarget(fleet, machine, generation, member)


async def test_a_watch_notices_a_guest_that_falls_quiet_with_no_reset(lab, launcher, target):
    root = lab.sysroot("a")
    assert (await launcher.call(MemberCall.LAUNCH, target, 0)).state is LaunchState.RUNNING

    (root / "bin/sleep").write_text("#!/bin/sh\nexec /bin/sleep 300\n")
    (root / "bin/sleep").chmod(0o755)
    async with asyncio.timeout(60):
        assert (await launcher.call(MemberCall.WATCH, target, 300)).state is LaunchState.SILENT


async def test_another_machine_at_its_address_tells_nothing_of_a_job(lab, launcher, target):
    other = await lab.add("b")
    machine = replace(target.machine, private_address=other.private_address)
    reply = await launcher.call(MemberCall.WATCH, replace(target, machine=machine), 0)
    assert reply.state is LaunchState.SILENT
    assert "another machine" in reply.detail
    assert await launcher.search(target.fleet, machine, ["llm"]) is None
