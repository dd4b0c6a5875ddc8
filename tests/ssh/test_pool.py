import asyncio
import resource
import signal

import pytest

from fleetwatch.ssh.client import SshClient, SshOutput
from tests.support.waiting import until

WHICH = 'echo "$SSH_CONNECTION"'


def closed(sshd):
    return sshd.log.count("Disconnected from user")


async def test_one_connection_serves_a_machine_until_the_way_to_it_changes(run, sshd, client):
    first, *others = await asyncio.gather(*(run(WHICH) for _ in range(4)))
    others += [await run(WHICH, probe_timeout=f"{seconds}s") for seconds in range(30, 45)]
    assert (set(others), sshd.connections) == ({first}, 1)

    await run(WHICH, host="127.0.0.2")
    await run(WHICH, host="127.0.0.2", allowed_networks="127.0.0.0/8")
    client.forget("m1")
    await run(WHICH, host="127.0.0.2", allowed_networks="127.0.0.0/8")
    await client.close()
    await until(lambda: closed(sshd) == sshd.connections == 4)


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
async def test_a_dead_connection_is_replaced_and_the_script_runs_once(run, sshd, fate):
    await run("true")
    sshd.signal_connections(signal.Signals[fate])
    assert await run("echo ran >>~/runs; echo done", connect_timeout="2s") == SshOutput("done\n")
    sshd.signal_connections(signal.SIGCONT)
    await run("true")
    assert ((sshd.folder / "runs").read_text(), sshd.connections) == ("ran\n", 2)


async def test_a_script_that_loses_its_connection_is_not_sent_again(run, sshd):
    await run("true")
    running = asyncio.create_task(run(f"echo ran >>~/runs; {sshd.hang}"))
    await until((sshd.folder / "runs").exists)
    sshd.signal_connections()
    assert await running == SshOutput("")
    assert ((sshd.folder / "runs").read_text(), sshd.connections) == ("ran\n", 1)


async def test_a_hung_command_ends_the_connection_but_not_under_another(run, sshd):
    hook = asyncio.create_task(run("touch ~/began; until [ -e ~/go ]; do sleep 0.1; done; echo ok"))
    await until((sshd.folder / "began").exists)
    assert (await run(sshd.hang, probe_timeout="100ms")).timed_out
    assert await run("touch ~/go") == SshOutput("")
    assert await hook == SshOutput("ok\n")
    await until(lambda: (sshd.connections, closed(sshd)) == (2, 1))


async def test_no_command_uses_up_the_sessions(run, sshd):
    sshd.restart("MaxSessions 1")
    for script in (sshd.hang, f"exec >&- 2>&-; {sshd.hang}", "yes"):
        await run(script, probe_timeout="500ms")
        assert await run("echo ok") == SshOutput("ok\n")
    assert "no more sessions" not in sshd.log.partition("Disconnected")[0]
    # Not by the log: a connection that is closed in mid-flood may be reset, with no goodbye.
    assert sshd.connections >= 4
    await until(lambda: sshd.open_connections <= 1)


async def test_a_connection_that_is_unused_or_unpinned_closes_by_itself(run, sshd):
    class Pins(dict):
        async def host_key(self, machine_id):
            return self.get(machine_id)

        async def pin_host_key(self, machine_id, key):
            self[machine_id] = key

    pins = Pins()
    client = SshClient(pins, idle=1.5)
    await run("true", client=client)
    del pins["m1"]

    async def pinned_anew():
        await run("true", client=client)
        return "m1" in pins

    await until(pinned_anew)
    await until(lambda: closed(sshd) == sshd.connections >= 2)


async def test_too_few_open_files_cost_only_the_keeping(run, sshd, store, caplog):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (4, limits[1]))
    try:
        client = SshClient(store)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for machine_id in "abcd" * 2:
        assert await run("echo ok", machine_id, client=client) == SshOutput("ok\n")
    assert sshd.connections == 2 + 2 * 2
    assert caplog.text.count("room to keep 2 SSH connections") == 1
    await client.close()
