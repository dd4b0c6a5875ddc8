"""`check`, against a real sshd."""

import re
import shlex
import stat
import subprocess
from pathlib import Path

import pytest

from tests.support.smi import card, xml
from tests.support.sshd import free_port, make_key


@pytest.fixture
def check(fleetwatch, sshd):
    sshd.set_smi(xml(card()))
    login = ("--user", sshd.user, "--port", sshd.port, "--key", sshd.key)
    return lambda *arguments, **how: fleetwatch("check", *login, *arguments, **how)


@pytest.fixture
def dot_ssh():
    (folder := Path.home() / ".ssh").mkdir()
    return folder


def public(key):
    return Path(f"{key}.pub").read_text()


def refused_keys(result):
    return {
        name: finding["message"]
        for name, machine in result.machines.items()
        for finding in machine["findings"]
        if finding["code"] == "ssh.host_key_changed"
    }


def follow_hint(hint):
    subprocess.run(shlex.split(re.search("`(ssh-keygen .*)`", hint)[1]), check=True)


async def test_hosts_are_named_as_typed_and_nothing_is_left_behind(check, sshd, tmp_path):
    full = f"{sshd.user}@127.0.0.4:{sshd.port}"
    listed = "# rack 1\r\n127.0.0.5 slots=8\r\n127.0.0.1\r\n".encode("utf-16")
    result = await check("127.0.0.[1-2],127.0.0.3", full, "--hostfile", "-", "--json", stdin=listed)
    assert result.code == 0, result.out + result.err
    assert result.err == ""
    assert set(result.machines) == {full, *(f"127.0.0.{last}" for last in "1235")}
    assert sshd.connections == 5
    assert list(tmp_path.iterdir()) == [sshd.folder]


async def test_the_table_has_the_worst_first_and_every_finding(check, sshd):
    sshd.set_smi(xml(card(volatile=28)))
    hosts = (f"127.0.0.1:{free_port()}", "127.0.0.2")
    result, document = await check(*hosts), await check(*hosts, "--json")
    lines = result.out.splitlines()
    assert result.code == 1, result.out + result.err
    assert document.code == 1, document.out + document.err
    assert lines[1].split()[:2] == ["127.0.0.2", "move"]
    assert lines[-1] == "2 hosts: 1 unknown, 1 move"
    for machine in document.machines.values():
        assert machine["findings"]
        assert all(finding["message"] in result.out for finding in machine["findings"])


async def test_hosts_are_probed_together_and_given_up_on(check, sshd):
    arrived = sshd.folder / "arrived"
    arrived.mkdir()
    wait = f"until [ $(ls {arrived} | wc -l) -ge 4 ]; do sleep 0.05; done"
    sshd.on_login(f"touch {arrived}/$$; timeout 60 sh -c '{wait}'")
    assert (await check("127.0.0.[1-4]")).code == 0
    sshd.on_login(sshd.hang)
    result = await check(sshd.host, "--timeout", "3s", "--json")
    assert result.code == 1, result.out + result.err
    assert result.machines[sshd.host]["verdict"] == "unknown"


async def test_a_new_key_is_remembered_and_the_hint_for_a_changed_one_works(check, sshd):
    assert (await check(sshd.host)).code == 0
    ours = Path.home() / ".local/state/fleetwatch/known_hosts"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (ours, ours.parent)] == [0o600, 0o700]

    make_key(sshd.host_keys[0])
    sshd.restart()
    hint = refused_keys(await check(sshd.host, "--json"))[sshd.host]
    assert "repin" not in hint
    assert "Accepted" not in sshd.log
    follow_hint(hint)
    assert (await check(sshd.host)).code == 0


@pytest.mark.parametrize("hashed", [False, True])
async def test_known_hosts_is_honoured_and_never_written(check, sshd, dot_ssh, hashed):
    right, wrong = public(sshd.host_keys[0]), public(make_key(dot_ssh / "other"))
    known = dot_ssh / "known_hosts"
    known.write_text(
        f"[127.0.0.1]:{sshd.port} {wrong}[127.0.0.1]:{sshd.port} {right}"
        f"[127.0.0.2]:{sshd.port} {wrong}"
        f"127.0.0.3 {wrong}"  # port 22 is another server
        f"@revoked [127.0.0.4]:{sshd.port} {right}"
    )
    if hashed:
        subprocess.run(["ssh-keygen", "-H", "-f", known], check=True)
    torn = "\0" * 90  # as a crash during an append leaves it
    known.write_text(before := f"{torn}\nbroken\n{known.read_text()}")
    refused = refused_keys(await check("127.0.0.[1-4]", "--json"))
    assert list(refused) == ["127.0.0.2", "127.0.0.4"]
    assert str(known) in refused["127.0.0.2"]
    assert "revoked" in refused["127.0.0.4"]
    assert known.read_text() == before


async def test_ssh_config_gives_the_login_and_the_name_of_the_key(fleetwatch, sshd, dot_ssh):
    (dot_ssh / "config").write_text(
        f"Host gpu*\nHostname {sshd.host}\nPort {sshd.port}\nUser {sshd.user}\n"
        f"IdentityFile {sshd.key}\nUserKnownHostsFile ~/.ssh/rack\nHost gpu2\nHostKeyAlias old\n"
    )
    (dot_ssh / "rack").write_text(f"old {public(make_key(dot_ssh / 'other'))}")
    sshd.set_smi(xml(card()))
    result = await fleetwatch("check", "gpu[1-2]", "--json")
    assert result.machines["gpu1"]["verdict"] in ("healthy", "warn")
    follow_hint(refused_keys(result)["gpu2"])
    assert (await fleetwatch("check", "gpu2")).code == 0


async def test_an_unwritable_home_is_mentioned_once(check, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null/state")
    result = await check("127.0.0.[1-2]")
    assert result.code == 0, result.out + result.err
    assert result.err.count("not remembered") == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "no host"),
        (["127.0.0.[1-99999999]"], "more than 10,000"),
        (["--hostfile", "absent"], "absent cannot be read"),
        (["127.0.0.1", "--key", "absent"], "--key absent cannot be read"),
        (["127.0.0.1", "--timeout", "5"], "not a duration"),
    ],
)
async def test_bad_usage_dials_nothing(check, sshd, arguments, words):
    result = await check(*arguments, "--json")
    assert result.code == 2, result.out + result.err
    assert result.machines == {}
    assert sshd.connections == 0
    assert words in result.err
