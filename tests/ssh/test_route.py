"""allowed_networks and ~/.ssh/config, against real OpenSSH."""

from functools import partial

import pytest

from tests.ssh.reports import codes, public, worked
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("host", "rule"),
    [
        ("127.0.0.1", ""),
        ("localhost", ""),
        ("127.0.0.2", "Hostname 127.0.0.1"),
        ("127.0.0.2", "ProxyJump 127.0.0.1:{port}"),
        ("127.0.0.2", "ProxyCommand touch {trace}"),
    ],
)
async def test_nothing_outside_allowed_networks_is_dialled(
    probe, listener, ssh_config, tmp_path, host, rule
):
    port, trace = listener.getsockname()[1], tmp_path / "proxied"
    ssh_config.write_text(f"Host 127.0.0.2\n{rule.format(port=port, trace=trace)}\n")
    report = await probe(host, port=port, allowed_networks=["127.0.0.2/32"])
    assert codes(report) == ["ssh.not_allowed"]
    assert not trace.exists()
    with pytest.raises(BlockingIOError):
        listener.accept()


async def test_a_proxy_named_in_a_final_match_is_not_dialled_either(probe, listener, ssh_config):
    jump = f"ProxyJump 127.0.0.1:{listener.getsockname()[1]}"
    ssh_config.write_text(f"Match final host 127.0.0.2\n{jump}\n")
    report = await probe("127.0.0.2", allowed_networks=["127.0.0.2/32"], connect_timeout="2s")
    with pytest.raises(BlockingIOError):
        listener.accept()
    assert codes(report) == ["ssh.not_allowed"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_an_address_inside_allowed_networks_is_probed(probe, host):
    assert worked(await probe(host, allowed_networks=["127.0.0.0/8"]))


@pytest.mark.parametrize("heading", ["Host 127.0.0.99", "Match final originalhost 127.0.0.99"])
async def test_ssh_config_fills_in_what_ours_leaves_out(probe, sshd, ssh_config, heading):
    alias = partial(probe, "127.0.0.99", allowed_networks=[sshd.host])
    heading = f"Hostname {sshd.host}\n{heading}"  # as in ssh, a final pass cannot change the host
    rules = f"Port {sshd.port}\nIdentityFile {sshd.key}"
    ssh_config.write_text(f"{heading}\n{rules}\nUser {sshd.user}\n")
    assert worked(await alias(user=None, port=None, key=None))

    ssh_config.write_text(f"{heading}\n{rules}\nUser no-such-user\n")
    assert worked(await alias(port=None, key=None))
    assert "no-such-user" in (await alias(user=None)).symptoms[0].message


async def test_a_jump_host_is_used_when_no_networks_are_set(probe, sshd, agent, ssh_config):
    ssh_config.write_text(f"Host 127.0.0.2\nProxyJump {sshd.user}@{sshd.host}:{sshd.port}\n")
    assert codes(await probe("127.0.0.2")) == ["ssh.config"]
    ssh_config.with_name("known_hosts").write_text(f"* {public(sshd.host_keys[0])}\n")

    async def works():
        return worked(await probe("127.0.0.2"))

    await until(works)
    assert worked(await probe("127.0.0.2", "m2"))
    assert sshd.log.count("Accepted publickey") == 3  # one jump serves both


async def test_settings_meant_for_a_terminal_do_not_spoil_a_probe(probe, ssh_config):
    ssh_config.write_text("RequestTTY force\nRemoteCommand echo tmux\nControlMaster auto\n")
    assert worked(await probe())


async def test_a_broken_ssh_config_is_named(probe, ssh_config):
    ssh_config.write_text("Match nonsense\n")
    assert codes(await probe()) == ["ssh.config"]
