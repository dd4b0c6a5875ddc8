import asyncio
import gc
import os
from functools import partial

import pytest

from fleetwatch.config.source import ConfigError
from fleetwatch.guest import nvidia
from fleetwatch.model.health import ProbeResult
from tests.ssh.reports import codes, public, worked
from tests.support.sshd import free_port, make_key
from tests.support.waiting import until


async def test_a_probe_takes_one_connection_and_one_command(probe, sshd):
    report = await probe(gpus=0)
    assert report.boot_id == (sshd.folder / "proc/sys/kernel/random/boot_id").read_text().strip()
    assert worked(report)
    assert (sshd.connections, sshd.log.count("Starting session")) == (1, 1)


async def test_every_capture_reads_the_same_through_the_real_script(probe, sshd, captures):
    files = sorted((captures / "gpu" / "smi-xml").glob("*.xml"))
    gpus = 0
    for file in files:
        sshd.set_smi(file.read_bytes())
        report = await probe(gpus=None)
        direct = nvidia.read(file.read_text(), 0, ProbeResult())
        assert (report.gpus, report.symptoms) == (direct.gpus, direct.symptoms), file.name
        gpus += len(report.gpus or ())
    assert gpus > len(files)


async def test_the_status_of_nvidia_smi_comes_through_with_invalid_utf8(probe, sshd):
    sshd.set_smi(b"no \xff\xfe driver", status=9)
    (symptom,) = (await probe(gpus=1)).symptoms
    assert "status 9: no \ufffd\ufffd driver" in symptom.message


async def test_login_chatter_is_ignored(probe, sshd):
    sshd.on_login(r"echo warning >&2; printf 'Welcome \377\nexit 1\nno newline'")
    assert worked(await probe())


async def test_a_login_that_runs_nothing_is_quoted(probe, sshd):
    sshd.on_login("echo Please login as ubuntu; exit")
    report = await probe()
    assert codes(report) == ["probe.incomplete"]
    assert "Please login as ubuntu" in report.symptoms[0].message


async def test_a_probe_returns_while_nvidia_smi_still_runs(probe, sshd):
    sshd.set_smi(hang=True)
    report = await probe(gpus=1, probe_timeout="6s")
    assert codes(report) == ["smi.timeout"]
    assert report.boot_id


async def test_a_hung_command_is_abandoned(probe, sshd):
    sshd.on_login(sshd.hang)
    report = await probe(probe_timeout="300ms")
    assert (report.answered, codes(report)) == (True, ["probe.timeout"])


async def test_endless_output_is_cut_off_before_the_time_limit(probe, sshd):
    sshd.on_login("exec yes")
    assert codes(await probe()) == ["probe.incomplete"]


async def test_a_host_key_is_pinned_to_the_machine_and_not_its_address(probe, sshd, store):
    assert worked(await probe())
    first = public(sshd.host_keys[0])
    assert await store.host_key("m1") == first
    assert worked(await probe(sshd.addresses[1]))

    make_key(sshd.host_keys[0])
    sshd.restart()
    report = await probe(sshd.addresses[2])
    assert (report.answered, codes(report)) == (True, ["ssh.host_key_changed"])
    assert "Accepted" not in sshd.log
    assert await store.host_key("m1") == first
    assert worked(await probe(machine_id="heir to the address"))


@pytest.mark.parametrize("kind", ["rsa", "ecdsa"])
async def test_a_server_may_gain_a_kind_of_key_but_not_lose_the_pinned_one(probe, sshd, kind):
    old, new = make_key(sshd.folder / kind, kind), sshd.host_keys[0]
    for keys, expected in ([old], []), ([new, old], []), ([new], ["ssh.host_key_changed"]):
        sshd.host_keys = keys
        sshd.restart()
        assert codes(await probe()) == expected


async def test_a_refused_login_is_an_answer_and_pins_nothing(probe, store, tmp_path):
    report = await probe(key=make_key(tmp_path / "stranger"))
    assert (report.answered, codes(report)) == (True, ["ssh.login_refused"])
    assert await store.host_key("m1") is None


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
    rules = f"Hostname {sshd.host}\nPort {sshd.port}\nIdentityFile {sshd.key}"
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


async def test_the_agent_logs_in_and_is_never_forwarded(probe, sshd, agent, ssh_config):
    ssh_config.write_text("ForwardAgent yes\n")
    sshd.on_login('echo "${SSH_AUTH_SOCK:-none}" >"$HOME/forwarded"')
    assert worked(await probe(key=None))
    assert (sshd.folder / "forwarded").read_text() == "none\n"


@pytest.mark.parametrize("name", ["id_ed25519", "id_ed25519.pub", "missing"])
async def test_an_unusable_identity_file_leaves_it_to_the_agent(probe, agent, ssh_config, name):
    make_key(ssh_config.with_name("id_ed25519"), passphrase="open sesame")
    ssh_config.write_text(f"IdentityFile ~/.ssh/{name}\n")
    assert worked(await probe(key=None))


def test_a_key_that_cannot_log_in_is_refused_with_the_config(probe, sshd, tmp_path):
    with pytest.raises(ConfigError, match=r"has a passphrase.*ssh-add"):
        probe(key=make_key(tmp_path / "locked", passphrase="open sesame"))
    with pytest.raises(ConfigError, match="private half"):
        probe(key=f"{sshd.key}.pub")


async def test_a_closed_port_is_no_answer(probe):
    report = await probe(port=free_port())
    assert (report.answered, codes(report)) == (False, ["ssh.unreachable"])
    assert "connection refused" in report.symptoms[0].message


async def test_a_listener_that_never_speaks_is_no_answer(probe, listener):
    report = await probe(port=listener.getsockname()[1], connect_timeout="200ms")
    assert (report.answered, codes(report)) == (False, ["ssh.unreachable"])
    assert "no answer" in report.symptoms[0].message


async def test_a_listener_that_always_hangs_up_is_given_up_on(probe):
    async with await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1", 0) as server:
        report = await probe(port=server.sockets[0].getsockname()[1], connect_timeout="1s")
    assert (report.answered, codes(report)) == (False, ["ssh.unreachable"])


async def test_forty_hosts_behind_one_default_sshd_are_all_probed(probe, sshd):
    hosts = (sshd.addresses * 3)[:40]
    reports = await asyncio.gather(*(probe(host, f"m{n}") for n, host in enumerate(hosts)))
    assert [report.symptoms for report in reports] == [()] * 40


async def test_no_outcome_leaks_a_file_descriptor(probe, sshd, agent, listener, tmp_path):
    def open_files():
        return len(os.listdir("/proc/self/fd"))

    stranger = make_key(tmp_path / "stranger")
    gc.collect()
    before = open_files()
    await probe()
    await probe(key=None)
    await probe(key=None, user="no-such-user")
    await probe(key=stranger)
    await probe(port=free_port())
    await probe(port=listener.getsockname()[1], connect_timeout="100ms")
    sshd.on_login(f'touch "$HOME/began"; {sshd.hang}')
    cancelled = asyncio.create_task(probe())
    await until((sshd.folder / "began").exists)
    cancelled.cancel()
    await probe(probe_timeout="100ms")
    await until(lambda: open_files() <= before, within=5)
