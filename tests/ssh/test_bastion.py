import asyncio
import signal
from functools import partial

import pytest

from tests.ssh.reports import codes, public, worked
from tests.support.sshd import free_port, make_key
from tests.support.waiting import until


@pytest.fixture
def through(probe, bastion):
    name = f"{bastion.user}@{bastion.host}:{bastion.port}"
    return partial(probe, bastion=name, bastion_key=bastion.key)


def blames(bastion, report):
    named = f"the bastion {bastion.user}@{bastion.host}:{bastion.port}"
    return codes(report) == ["ssh.config"] and named in report.symptoms[0].message


async def says(probe, words):
    """Its last failure is remembered for a moment, so wait for the new one."""

    async def said():
        report = await probe()
        return report if words in "".join(symptom.message for symptom in report.symptoms) else None

    return await until(said)


async def works(probe):
    return worked(await probe())


async def test_many_machines_share_one_connection_and_one_failure(through, sshd, bastion):
    def everyone():
        return asyncio.gather(*(through(host, host) for host in sshd.addresses))

    assert all(map(worked, await everyone()))
    assert (bastion.connections, sshd.log.count("Accepted publickey")) == (1, 16)

    bastion.stop()
    assert all(blames(bastion, report) for report in await everyone())

    bastion.restart()
    await until(partial(works, through))
    assert bastion.connections == 1


async def test_a_bastion_that_falls_silent_is_blamed_and_replaced(through, bastion):
    assert worked(await through())
    bastion.signal_connections(signal.SIGSTOP)
    assert blames(bastion, await through(connect_timeout="300ms"))
    assert worked(await through())


async def test_a_bastion_that_refuses_is_blamed(through, sshd, bastion):
    report = await through(bastion_key=sshd.key)
    assert blames(bastion, report)
    assert "refused the login" in report.symptoms[0].message
    for option in ("AllowTcpForwarding no", "PermitOpen 127.0.0.2:1"):
        bastion.restart(option)
        assert blames(bastion, await says(through, "does not forward"))
    assert sshd.connections == 0


async def test_a_live_bastion_shows_a_machine_to_be_unreachable(through, listener):
    closed = await through(port=free_port())
    silent = await through(port=listener.getsockname()[1], connect_timeout="2s")
    assert codes(closed) == codes(silent) == ["ssh.unreachable"]
    assert "connection refused" in closed.symptoms[0].message
    assert "no answer" in silent.symptoms[0].message


async def test_its_host_key_is_pinned_until_known_hosts_has_the_new_one(
    through, bastion, store, ssh_config
):
    assert worked(await through())
    first = public(bastion.host_keys[0])
    make_key(bastion.host_keys[0])
    bastion.restart()
    assert blames(bastion, await says(through, "accept it into ~/.ssh/known_hosts"))
    assert "Accepted" not in bastion.log
    assert await store.host_key(f"bastion {bastion.host}:{bastion.port}") == first

    line = f"[{bastion.host}]:{bastion.port} {public(bastion.host_keys[0])}\n"
    ssh_config.with_name("known_hosts").write_text(line)
    await until(partial(works, through))


async def test_allowed_networks_hold_for_both_ends(through, sshd, bastion):
    for allowed in ("127.0.0.1/32", "127.0.0.2/32"):
        assert codes(await through("127.0.0.2", allowed_networks=[allowed])) == ["ssh.not_allowed"]
    assert (bastion.connections, sshd.connections) == (0, 0)
    assert worked(await through("localhost", allowed_networks=["127.0.0.1/32"]))


async def test_the_agent_serves_both_and_is_forwarded_to_neither(
    through, sshd, bastion, agent, ssh_config
):
    (bastion.folder / "authorized_keys").write_text(public(sshd.key))
    ssh_config.write_text("ForwardAgent yes\n")
    sshd.on_login('echo "${SSH_AUTH_SOCK:-none}" >"$HOME/forwarded"')
    assert worked(await through(key=None, bastion_key=None))
    assert (sshd.folder / "forwarded").read_text() == "none\n"
    assert "Starting session" not in bastion.log


async def test_check_goes_through_it(fleetwatch, sshd, bastion):
    (bastion.folder / "authorized_keys").write_text(public(sshd.key))
    login = ("--user", sshd.user, "--port", sshd.port, "--key", sshd.key, "--json")
    name = f"{bastion.host}:{bastion.port}"
    result = await fleetwatch("check", "127.0.0.[1-3]", *login, "--bastion", name)
    assert (result.code, len(result.machines), bastion.connections) == (0, 3, 1)

    make_key(bastion.host_keys[0])
    bastion.restart()
    result = await fleetwatch("check", "127.0.0.1", *login, "--bastion", name)
    assert result.code == 1
    assert f"the bastion {name} cannot be used: its host key has changed" in result.out
