"""A fault of a ProxyCommand is not the machine's. Against real OpenSSH."""

import gc
import os
import resource
from pathlib import Path

import pytest

from fleetwatch.config.settings import SshSettings
from fleetwatch.config.values import Endpoint
from fleetwatch.ssh.errors import SshError
from tests.ssh.reports import codes, message, public, worked
from tests.support.sshd import free_port
from tests.support.waiting import until

MACHINE = "127.0.0.2"


@pytest.fixture
def proxy(ssh_config):
    return lambda command: ssh_config.write_text(f"Host {MACHINE}\nProxyCommand {command}\n")


def forward(bastion, port=None):
    """OpenSSH's own client, as a ProxyCommand."""
    options = "-F none -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
    login = f"-i {bastion.key} -p {port or bastion.port} {bastion.user}@{bastion.host}"
    return f"ssh {options} -W %h:%p {login}"


async def test_a_proxy_may_write_to_stderr_in_mid_stream(probe, proxy, bastion):
    proxy(f'sh -c "{forward(bastion)} | tee /dev/stderr"')
    assert worked(await probe(MACHINE))


async def test_a_proxy_is_run_through_a_shell(probe, proxy, bastion):
    (Path.home() / "address").write_text(MACHINE)
    proxy("echo Starting session; " + forward(bastion).replace("%h", "$(cat ~/address)"))
    assert worked(await probe(MACHINE))


async def test_a_user_name_is_never_run_by_a_proxys_shell(probe, proxy):
    proxy("cd; echo %r")
    report = await probe(f"me;>ran@{MACHINE}")
    assert not (Path.home() / "ran").exists()
    assert codes(report) == ["ssh.config"]
    assert "take %r out" in message(report)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("echo Token has expired >&2; exit 255", "status 255: Token has expired"),
        ("echo Token has expired", "Token has expired"),
        ("echo 'wss://host/open?token=secret closed' >&2; exit 1", "wss://host/*** closed"),
        ("no-such-proxy %h %p", "no-such-proxy"),
        ("false", "it gave no reason"),
        ("true", "it gave no reason"),
        ("echo Enter the code >&2; sleep 60", "no answer in 1 s: Enter the code"),
        ("echo SSH-2.0-Gateway; read line; echo Session ended >&2; exit 1", "Session ended"),
    ],
)
async def test_a_proxy_that_fails_is_blamed_in_its_own_words(probe, proxy, command, words):
    proxy(command)
    report = await probe(MACHINE, connect_timeout="1s")
    assert codes(report) == ["ssh.config"]
    assert words in message(report)


async def test_a_proxy_whose_own_server_refuses_is_blamed(probe, proxy, bastion):
    proxy(forward(bastion, port=free_port()))
    report = await probe(MACHINE)
    assert codes(report) == ["ssh.config"]
    assert "Connection refused" in message(report)


async def test_a_proxy_that_the_machine_refuses_shows_it_unreachable(probe, proxy, bastion):
    proxy(forward(bastion))
    report = await probe(MACHINE, port=free_port())
    assert codes(report) == ["ssh.unreachable"]
    assert "Connection refused" in message(report)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("nc: connect to %h port %p (tcp) failed: Connection refused", "ssh.unreachable"),
        ("nc: connect to %h port %p (tcp) timed out: Operation now in progress", "ssh.unreachable"),
        ("07:00:00 socat[9] E connect(5, AF=2 %h:%p, 16): No route to host", "ssh.unreachable"),
        ("Ncat: Connection refused.", "ssh.unreachable"),
        ("ConnectionRefusedError: [Errno 111] Connection refused", "ssh.unreachable"),
        ("nc: connect to %h port 1080 (tcp) failed: Connection refused", "ssh.config"),
        ("nc: connect to %h port %p (tcp) failed: Network is unreachable", "ssh.config"),
        ("cannot reach %h:%p: dial tcp gateway:443: connection refused", "ssh.config"),
        ("Ncat: Proxy connection failed: Connection refused.", "ssh.config"),
        ("Connection timed out during banner exchange", "ssh.config"),
        ("The login timed out", "ssh.config"),
    ],
)
async def test_who_a_proxys_words_are_about(probe, proxy, line, code):
    proxy(f"echo '{line}' >&2; exit 1")
    assert codes(await probe(MACHINE)) == [code]


async def test_a_refused_login_is_the_same_behind_a_proxy(probe, proxy, bastion):
    proxy(forward(bastion))
    assert codes(await probe(MACHINE, key=bastion.key)) == ["ssh.login_refused"]


async def test_a_proxy_that_dies_is_run_again(run, proxy, bastion):
    proxy(forward(bastion))
    assert (await run("echo one", host=MACHINE)).text == "one\n"
    bastion.restart()
    assert (await run("echo two", host=MACHINE)).text == "two\n"


@pytest.mark.parametrize("way", ["bastion", "ProxyJump"])
async def test_a_bastions_own_proxy_is_quoted(probe, ssh_config, way):
    jump = f"Host {MACHINE}\nProxyJump 127.0.0.3\n" if way == "ProxyJump" else ""
    ssh_config.write_text(f"{jump}Host 127.0.0.3\nProxyCommand echo Expired >&2; exit 1\n")
    report = await probe(MACHINE, bastion=None if jump else "127.0.0.3")
    assert codes(report) == ["ssh.config"]
    assert "Expired" in message(report)


async def test_a_jump_host_is_reached_through_its_proxy(probe, sshd, bastion, agent, ssh_config):
    ssh_config.with_name("known_hosts").write_text(f"* {public(sshd.host_keys[0])}\n")
    ssh_config.write_text(
        f"Host {MACHINE}\nProxyJump {sshd.user}@127.0.0.3:{sshd.port}\n"
        f"Host 127.0.0.3\nProxyCommand {forward(bastion)}\n"
    )
    assert worked(await probe(MACHINE))


async def test_no_proxy_outlives_its_connection(probe, proxy, client, bastion, tmp_path):
    def open_files():
        return len(os.listdir("/proc/self/fd"))

    def is_running(pid):
        stat = Path(f"/proc/{pid}/stat")
        return stat.exists() and ") Z " not in stat.read_text()

    gc.collect()
    before, pids = open_files(), tmp_path / "pids"
    for command in (forward(bastion), "wait"):
        proxy(f"sleep 60 & echo $! >>{pids}; {command}")
        await probe(MACHINE, connect_timeout="2s")
    await client.close()
    assert len(pids.read_text().split()) == 2
    await until(lambda: not any(map(is_running, pids.read_text().split())))
    await until(lambda: open_files() <= before)


@pytest.mark.parametrize("proxied", [False, True])
async def test_running_out_of_open_files_is_our_fault(
    client, sshd, proxy, bastion, proxied, monkeypatch
):
    monkeypatch.setenv("LOGNAME", sshd.user)  # or /etc/passwd is the first file that fails
    if proxied:
        proxy(forward(bastion))
    settings = SshSettings(user=sshd.user, key=str(sshd.key), port=sshd.port)
    await client.run("warm-up", Endpoint(sshd.host), settings, "true")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with open(os.devnull) as file:
        lowest_free = file.fileno()
    # Reading ~/.ssh/config takes one file, and a proxy's pipes take more.
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + proxied, limits[1]))
    try:
        with pytest.raises(SshError, match=r"[Tt]oo many open files") as raised:
            await client.run("m1", Endpoint(MACHINE), settings, "true")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert raised.value.code == "ssh.config"
