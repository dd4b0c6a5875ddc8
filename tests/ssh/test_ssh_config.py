"""~/.ssh/config means to us what it means to `ssh`. Against real OpenSSH."""

import getpass
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.config.settings import SshSettings
from fleetwatch.config.source import ConfigError
from fleetwatch.config.values import Endpoint
from fleetwatch.guest.prober import SshProber
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.ssh.errors import SshError
from fleetwatch.ssh.route import plan_bastion_route, plan_route
from tests.ssh.reports import codes, message, public, worked
from tests.ssh.test_proxy import forward

SHOW = "ProxyCommand sh -c 'echo %h %n %p %r %k 100%% ${UNSET_HERE:-x} >~/dialled'"


@pytest.mark.parametrize(
    "text",
    [
        "Host gpu*\nPort 2200 # the team's port\nUser=ann",
        "Host GPU1 gpu1 !gpu2\nHostname %h.Example.test\nHostKeyAlias rack",
        "Include conf.d/*\nUser late",
        f"{SHOW}\nInclude conf.d/b\nUser late\nHostname late.test",
        'Match exec "test %h:%p = gpu1:22"\nUser matched',
        'Match !exec "test %n = gpu1"\nUser wrong',
        "Host gpu1\nHostname real.test\nPort 2201\nMatch final host real.test\nUser last\nPort 9",
        "IgnoreUnknown UseKeychain\nUseKeychain yes\nAddKeysToAgent yes\nSetEnv A=b",
        f"{SHOW}\nProxyJump 127.0.0.1:1",
    ],
)
def test_a_proxy_is_given_what_ssh_gives_it(ssh_config, text):
    folder, dialled = ssh_config.with_name("conf.d"), Path.home() / "dialled"
    folder.mkdir()
    for name, port in (("b", 2), ("c", 3), ("a", 1)):
        (folder / name).write_text(f"Host gpu1\nPort {port}\n")
        (folder / name).chmod(0o600)
    ssh_config.write_text(f"{text}\nHost *\n{SHOW}\n")
    subprocess.run(["ssh", "-F", ssh_config, "gpu1"], stdin=subprocess.DEVNULL)
    by_ssh = dialled.read_text()
    dialled.unlink()
    subprocess.run(plan_route(Endpoint("gpu1"), SshSettings()).proxy_command, shell=True)
    assert dialled.read_text() == by_ssh


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Port many", "line 1"),
        ("ProxyCommand date +%Y", "unknown token %Y"),
        ('Match exec "sleep 2"', "did not finish reading"),
    ],
)
def test_a_config_that_cannot_be_used_is_explained(ssh_config, text, words):
    ssh_config.write_text(text + "\n")
    timeout = "500ms" if "sleep" in text else "30s"
    with pytest.raises(SshError, match=words) as raised:
        plan_route(Endpoint("gpu1"), SshSettings(connect_timeout=timeout))
    assert raised.value.code == "ssh.config"


def test_a_daemon_that_match_exec_starts_is_not_waited_for(ssh_config):
    daemon = f"while [ -e {ssh_config} ]; do sleep 0.1; done &"
    ssh_config.write_text(f'Match exec "{daemon}"\nPort 2200\n')
    try:
        assert plan_route(Endpoint("gpu1"), SshSettings()).port == 2200
    finally:
        ssh_config.unlink()


def test_a_user_name_is_never_run_by_match_exec(ssh_config):
    ssh_config.write_text('Match exec "cd; echo %r"\nPort 2200\n')
    route = plan_route(Endpoint("gpu1", user="me;>ran"), SshSettings())
    assert (route.user, route.port, (Path.home() / "ran").exists()) == ("me;>ran", 2200, False)


@pytest.mark.parametrize("user", [None, "jump", getpass.getuser()])
def test_a_bastions_user_in_the_file_comes_before_the_machines(ssh_config, user):
    ssh_config.write_text(f"Host gate\nUser {user}\n" if user else "")
    ssh_config.chmod(0o600)
    settings = SshSettings(bastion="gate", user="worker", address="id")
    assert plan_bastion_route(settings).user == (user or "worker")


@pytest.mark.parametrize(
    ("text", "works"),
    [
        ("IdentityAgent SSH_AUTH_SOCK", True),
        ("IdentityAgent $OTHER_AGENT", True),
        ("IdentityAgent ${OTHER_AGENT}", True),
        ("IdentityAgent none", False),
        ("IdentitiesOnly yes\nIdentityFile %d/%h.pub", True),
        ("IdentitiesOnly yes", False),
        ("KexAlgorithms sntrup761x25519-sha512@openssh.com,curve25519-sha256\nSetEnv A=b", True),
    ],
)
async def test_the_agent_is_used_as_ssh_would(
    probe, sshd, agent, ssh_config, monkeypatch, text, works
):
    monkeypatch.setenv("OTHER_AGENT", "agent")
    if "OTHER" in text:
        monkeypatch.delenv("SSH_AUTH_SOCK")
    (Path.home() / f"{sshd.host}.pub").write_text(public(sshd.key))
    ssh_config.write_text(text + "\n")
    assert worked(await probe(key=None)) is works


async def test_a_chain_of_jump_hosts_is_followed(probe, sshd, bastion, ssh_config):
    ssh_config.write_text(
        f"Host first second\nHostname {bastion.host}\nPort {bastion.port} # a comment\n"
        f"User {bastion.user}\nIdentityFile {bastion.key}\nHostKeyAlias gate\n"
        "Host 127.0.0.2\nProxyJump first,second\n"
    )
    ssh_config.with_name("known_hosts").write_text(f"* {public(bastion.host_keys[0])}\n")
    assert worked(await probe("127.0.0.2"))
    assert bastion.log.count("Accepted publickey") == 2


@pytest.fixture
def probe_by_id(sshd, client):
    ssh = SshSettings(user=sshd.user, key=str(sshd.key), port=sshd.port, address="id")
    fleet = Ec2Fleet.model_construct(name="gpus", cloud="ec2", ssh=ssh)
    machine = Machine("", "a", "ec2", "", Power.RUNNING)

    def probe(machine_id):
        record = MachineRecord("gpus", replace(machine, id=machine_id))
        return SshProber(client).probe(record, fleet)

    return probe


async def test_an_id_is_reached_by_the_session_manager_stanza(
    probe_by_id, sshd, bastion, ssh_config, store
):
    aws = Path.home() / "aws"
    relay = forward(bastion).replace("%h:%p", f"{sshd.host}:{sshd.port}")
    aws.write_text(f'#!/bin/sh\necho "$@" >~/asked\necho; echo Starting session\nexec {relay}\n')
    aws.chmod(0o700)
    ssh_config.write_text(
        'Host i-* mi-*\nProxyCommand sh -c "~/aws ssm start-session --target %h '
        "--parameters 'portNumber=%p'\"\n"
    )
    assert (await probe_by_id("i-0abc")).answered
    asked = f"ssm start-session --target i-0abc --parameters portNumber={sshd.port}\n"
    assert aws.with_name("asked").read_text() == asked
    assert await store.host_key("i-0abc")


async def test_an_id_with_no_stanza_is_not_dialled(probe_by_id):
    report = await probe_by_id("localhost")
    assert (codes(report), "give it a ProxyCommand" in message(report)) == (["ssh.config"], True)


@pytest.mark.parametrize("machine_id", ["i-$(>ran)", "i-1;>ran", "-oProxyCommand=>ran"])
async def test_an_id_is_never_run_by_a_shell(probe_by_id, ssh_config, machine_id):
    ssh_config.write_text('Match exec "cd; echo %h"\nProxyCommand cd; echo %h\n')
    assert codes(await probe_by_id(machine_id)) == ["ssh.no_address"]
    assert not (Path.home() / "ran").exists()


async def test_static_hosts_have_no_ids(probe):
    with pytest.raises(ConfigError, match="has no cloud to give it ids"):
        await probe(address="id")
